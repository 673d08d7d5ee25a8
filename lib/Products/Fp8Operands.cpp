//===- Fp8Operands.cpp - A function's values in 8 bits --------------------===//
//
// A scale comes from the value itself, so nothing saturates, and no state has
// to be kept or saved. A row's scale makes its largest element exact, as that
// is often an outlier whose rounding would outweigh all the others'. A weight's
// is a power of two, which keeps exact what has few bits already.
//
// A step moves a weight by far less than e4m3's spacing. If its rounding error
// stayed the same, the model would learn to make up for that, and be worse
// without it. So a trainable weight's scale has a factor that differs by step.
//
//===----------------------------------------------------------------------===//

#include "Fp8Operands.h"
#include "dialects/Quip/ShardOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Support/Names.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

static constexpr double kLargestFp8 = 448;
/// Zeros get this scale. Kernels divide by a product of two scales.
static constexpr double kLeastScale = 0x1p-50;

Value quipc::padToVectors(TensorBuilder &b, Value value, int64_t dim) {
  return b.pad(value, dim, 0, llvm::mod(-shapeOf(value)[dim], kFp8Multiple));
}

static Value buildScale(TensorBuilder &b, Value largest) {
  return b.binary<MaxOp>(b.mul(largest, 1 / kLargestFp8), kLeastScale);
}

/// Beside x, an f32 has the spacing of the next power of two over 2^24. If x is
/// one itself, the sum rounds back.
static Value roundUpToPowerOfTwo(TensorBuilder &b, Value x) {
  constexpr double kShift = 0x1p24;
  Value spacing = b.sub(b.add(x, b.mul(x, 1 / kShift)), x);
  return b.binary<MaxOp>(b.mul(spacing, kShift), x);
}

static Value buildBytes(TensorBuilder &b, Value value, Value scales) {
  return b.convert(b.mul(b.widen(value), b.div(1.0, scales)),
                   Float8E4M3FNType::get(value.getContext()));
}

static Value buildOneScale(TensorBuilder &b, Value value) {
  return roundUpToPowerOfTwo(
      b, buildScale(
             b, b.reduceAll(ReduceKind::Max, b.unary<AbsOp>(b.widen(value)))));
}

/// In [1, 2). Multiples of the golden ratio fill that evenly from the start.
static Value buildDither(TensorBuilder &b, StepEditor &editor) {
  constexpr double kPeriod = 1 << 16, kGoldenShare = 40503;
  Value random = b.read(
      editor.getSingleState(Role::RandomState, {2}, b.builder.getI64Type()));
  Value step = b.reshape(b.slice(random, 0, 1, 1), {});
  Value phase = b.binary<AndOp>(b.mul(step, kGoldenShare), kPeriod - 1);
  return b.add(b.mul(b.convert(phase, b.builder.getF32Type()), 1 / kPeriod),
               1.0);
}

static bool comesFrom(Value weight, function_ref<bool(Operation *)> matches) {
  Operation *op = weight.getDefiningOp();
  return matches(op) || llvm::any_of(op->getOperands(), [&](Value operand) {
           return comesFrom(operand, matches);
         });
}

bool Fp8States::isTrained(Value weight) {
  return comesFrom(weight, [&](Operation *op) {
    StateOp state = editor.getStateRead(op->getResult(0));
    return state && state.getRole() != Role::Frozen;
  });
}

StateOp Fp8States::getScale(DecodeOp decode) {
  StepEditor::FrozenKey key = editor.identifyFrozen(decode);
  if (key.empty())
    return {};
  StateOp &state = scales[key];
  if (state)
    return state;
  if (!refresh)
    refresh = editor.appendFunction(kRefreshProgram, "scale_weights");
  Inserter b = Inserter::atEnd(refresh);
  b.location = decode.getLoc();
  IRMapping mapping;
  Value scale = buildOneScale(b, b.cloneComputation(decode, mapping));
  state = editor.addState(Role::Internal, "scale", typeOf(scale));
  b.write(state, scale);
  return state;
}

StateOp Fp8States::getCopy(StateOp weight, Value like, bool transposed) {
  StateOp &state = copies[{weight, like.getType(), transposed}];
  if (!state)
    state = editor.addState(Role::Internal, "rounded", typeOf(like));
  return state;
}

Scaled Fp8Operands::getRows(Value value) {
  Scaled &known = rows[value];
  if (known.bytes)
    return known;
  // Beside the producer, whose kernel it will share.
  Inserter b(value.getDefiningOp()->getNextNode());
  b.location = value.getLoc();
  known.scales = buildScale(
      b, b.reduceRows(ReduceKind::Max, b.unary<AbsOp>(b.widen(value))));
  known.bytes =
      buildBytes(b, padToVectors(b, value, rankOf(value) - 1), known.scales);
  return known;
}

Scaled Fp8Operands::getWeights(Value value, bool transposed, Operation *user) {
  if (Scaled decoded = decode(value, transposed, user); decoded.bytes)
    return decoded;
  // An fp32 weight is rounded only once.
  if (auto rounding = value.getDefiningOp<ConvertOp>();
      rounding && elementOf(rounding.getInput()).isF32())
    value = rounding.getInput();
  // `refresh` will take over all the work on a frozen one.
  StateOp state = states.editor.getStateRead(value);
  return state && state.getRole() != Role::Frozen &&
                 StepEditor::getMicroBatches(function) > 1
             ? roundAhead(state, transposed, user)
             : roundWeights(value, transposed, user);
}

Scaled Fp8Operands::decode(Value value, bool transposed, Operation *user) {
  auto op = stripReshapes(value).getDefiningOp<DecodeOp>();
  Shape shape(shapeOf(value));
  int64_t &height = shape[shape.size() - 2], &width = shape.back();
  if (!op || shapeOf(op).back() != width || height % kFp8Multiple != 0 ||
      width % kFp8Multiple != 0)
    return {};
  if (transposed)
    std::swap(height, width);
  Inserter b(user);
  Value &scale = decodedScales[op];
  if (StateOp state = states.getScale(op))
    scale = b.read(state);
  else if (!scale)
    scale = buildOneScale(b, op);
  return {
      b.create<DecodeFp8Op>(
          RankedTensorType::get(shape, Float8E4M3FNType::get(op.getContext())),
          scale, op.getParts(), op.getCodec(), op.getNumbers(), transposed,
          /*offset=*/llvm::APFloat(0.0)),
      scale};
}

Scaled Fp8Operands::roundWeights(Value value, bool transposed,
                                 Operation *user) {
  Scaled &known = weights[value];
  bool isFirst = !known.bytes;
  // Bytes that were kept for the backward pass would undo the sharding.
  if (Inserter b(user);
      isFirst || comesFrom(value, llvm::IsaPred<AllGatherOp>)) {
    int64_t last = rankOf(value) - 1;
    if (isFirst)
      known.scales = buildOneScale(b, value);
    if (isFirst && states.isTrained(value))
      known.scales = b.mul(known.scales, buildDither(b, states.editor));
    known.bytes =
        buildBytes(b, padToVectors(b, padToVectors(b, value, last), last - 1),
                   known.scales);
    if (!isFirst)
      kRecomputed.set(known.bytes.getDefiningOp(), 0);
  }
  return {transposed ? transpose(known.bytes, {}, user) : known.bytes,
          known.scales};
}

Scaled Fp8Operands::roundAhead(StateOp weight, bool transposed,
                               Operation *user) {
  if (!ahead)
    ahead = states.editor.prependFunction(function, "round_weights");
  Inserter early = Inserter::atEnd(ahead);
  Value &read = readsAhead[weight];
  if (!read)
    read = early.read(weight);
  Scaled made = roundWeights(read, transposed, ahead.front().getTerminator());
  auto handOver = [&](Value value, bool isTransposed) {
    StateOp copy = states.getCopy(weight, value, isTransposed);
    if (writtenAhead.insert(copy).second)
      early.write(copy, value);
    return Inserter(user).read(copy);
  };
  return {handOver(made.bytes, transposed), handOver(made.scales, false)};
}

Value Fp8Operands::transpose(Value bytes, Value factors, Operation *user,
                             Value table, int64_t groups) {
  Value &known = transposes[{bytes, factors, table}];
  if (Inserter b(user); !known)
    known = table ? b.create<TransposeRoutedOp>(bytes, table, factors, groups)
                  : b.create<TransposeFp8Op>(bytes, factors);
  return known;
}
