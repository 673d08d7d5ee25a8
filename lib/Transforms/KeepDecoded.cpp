//===- KeepDecoded.cpp - Spends spare memory on dense weights -------------===//
//
// A weight W that is only ever used between two Hadamard transforms is kept as
// U W U', which saves the transforms too.
//
//===----------------------------------------------------------------------===//

#include "KeepDecoded.h"
#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/GroupedOps.h"
#include "dialects/Quip/QuantOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Support/Names.h"

#include <map>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

namespace {
/// hadamard(hadamard'(x) W), or the same with W's transpose.
struct Sandwich {
  HadamardOp before, after;
  MatmulOp product;
};

/// One quantized matrix, in all functions.
struct Weight {
  Value getMatrix() const { return decodes.front()->getResult(0); }
  int64_t getBytes() const { return bytesOf(getMatrix()); }
  /// The elements per token that need no transform, for each one kept.
  double getMerit() const {
    ArrayRef<int64_t> shape = shapeOf(getMatrix());
    return hasOtherUses ? 0
                        : 1 / static_cast<double>(shape[0]) +
                              1 / static_cast<double>(shape[1]);
  }

  size_t number = 0;
  SmallVector<DecodeOp> decodes;
  SmallVector<Sandwich> sandwiches;
  bool hasOtherUses = false;
};
} // namespace

static std::optional<Sandwich> matchSandwich(OpOperand &weight) {
  auto product = dyn_cast<MatmulOp>(weight.getOwner());
  if (!product || weight.getOperandNumber() != 1 || product.getAddend())
    return std::nullopt;
  Value result = product;
  while (result.hasOneUse() && isa<ReshapeOp>(*result.user_begin()))
    result = result.user_begin()->getResult(0);
  auto before = stripReshapes(product.getLhs()).getDefiningOp<HadamardOp>();
  auto after = result.hasOneUse() ? dyn_cast<HadamardOp>(*result.user_begin())
                                  : HadamardOp();
  if (!before || !after || !before.getTransposed() || after.getTransposed() ||
      shapeOf(before).back() != shapeOf(product.getLhs()).back() ||
      shapeOf(after).back() != shapeOf(product).back())
    return std::nullopt;
  return Sandwich{before, after, product};
}

static void addUses(Weight &weight, Value matrix) {
  for (OpOperand &use : matrix.getUses()) {
    if (auto transpose = dyn_cast<TransposeOp>(use.getOwner());
        transpose && matrix.getDefiningOp<DecodeOp>())
      addUses(weight, transpose);
    else if (std::optional<Sandwich> sandwich = matchSandwich(use))
      weight.sandwiches.push_back(*sandwich);
    else
      weight.hasOtherUses = true;
  }
}

/// Experts are most of their model, and keeping them would undo its
/// quantization.
static bool holdsExperts(Value matrix) {
  return llvm::any_of(matrix.getUsers(), [](Operation *user) {
    auto product = dyn_cast<GroupedMatmulOp>(user);
    return product ? !product.isCounted()
                   : isView(user) && holdsExperts(user->getResult(0));
  });
}

static std::vector<Weight> findWeights(StepEditor &editor,
                                       ArrayRef<func::FuncOp> functions) {
  std::vector<Weight> weights;
  std::map<StepEditor::FrozenKey, size_t> numbers;
  for (func::FuncOp function : functions) {
    for (DecodeOp op : function.getOps<DecodeOp>()) {
      StepEditor::FrozenKey key = editor.identifyFrozen(op);
      if (key.empty() || holdsExperts(op))
        continue;
      size_t number = numbers.try_emplace(key, weights.size()).first->second;
      weights.resize(numbers.size());
      weights[number].number = number;
      weights[number].decodes.push_back(op);
      addUses(weights[number], op);
    }
  }
  return weights;
}

/// Gives (U W U')', rounded only once.
static Value buildTransformed(Inserter &b, DecodeOp decode) {
  Type element = elementOf(decode);
  if (isHalf(element))
    decode.getResult().setType(typeOf(decode).clone(b.builder.getF32Type()));
  auto transformRows = [&](Value matrix) {
    return b.create<HadamardOp>(matrix.getType(), matrix, /*transposed=*/false);
  };
  return b.convert(transformRows(b.transposeMatrix(transformRows(decode))),
                   element);
}

static void replaceSandwich(Sandwich sandwich, StateOp state) {
  Inserter b(sandwich.product);
  Value matrix = b.read(state);
  if (sandwich.product.getRhs().getDefiningOp<DecodeOp>())
    matrix = b.transposeMatrix(matrix);
  Value input =
      b.reshape(sandwich.before.getInput(), shapeOf(sandwich.product.getLhs()));
  sandwich.after.replaceAllUsesWith(
      b.reshape(b.matmul(input, matrix, {}, elementOf(sandwich.product)),
                shapeOf(sandwich.after)));
}

static void keep(const Weight &weight, StepEditor &editor,
                 func::FuncOp refresh) {
  Inserter b = Inserter::atEnd(refresh);
  b.location = weight.getMatrix().getLoc();
  IRMapping mapping;
  Value matrix = b.cloneComputation(weight.getMatrix(), mapping);
  if (!weight.hasOtherUses)
    matrix = buildTransformed(b, matrix.getDefiningOp<DecodeOp>());
  StateOp state = editor.addState(Role::Internal, "decoded", typeOf(matrix));
  b.write(state, matrix);

  if (weight.hasOtherUses)
    for (DecodeOp op : weight.decodes)
      op.replaceAllUsesWith(Inserter(op).read(state));
  else
    for (Sandwich sandwich : weight.sandwiches)
      replaceSandwich(sandwich, state);
}

/// Each of a weight's two layouts is kept by itself. The transforms stay, as
/// the codes are exact in 8 bits and the transformed weight is not.
static int64_t keepInFp8(StepEditor &editor, ArrayRef<func::FuncOp> functions,
                         int64_t mostBytes) {
  llvm::MapVector<std::tuple<StateOp, StateOp, Type, unsigned>,
                  SmallVector<DecodeFp8Op>>
      matrices;
  for (func::FuncOp function : functions)
    for (DecodeFp8Op op : function.getOps<DecodeFp8Op>())
      // Only a frozen matrix has its scale in a state.
      if (StateOp scale = editor.getStateRead(op.getScale());
          scale && rankOf(op) == 2)
        matrices[{editor.getStateRead(stripReshapes(op.getParts().front())),
                  scale, op.getType(), op.getTransposed()}]
            .push_back(op);
  int64_t bytes = 0;
  func::FuncOp refresh;
  for (ArrayRef<DecodeFp8Op> decodes : llvm::make_second_range(matrices)) {
    Value matrix = decodes.front()->getResult(0);
    if (bytesOf(matrix) > mostBytes - bytes)
      continue;
    if (!refresh)
      refresh = editor.appendFunction(kRefreshProgram, "decode_to_fp8");
    bytes += bytesOf(matrix);
    StateOp state = editor.addState(Role::Internal, "decoded", typeOf(matrix));
    Inserter b = Inserter::atEnd(refresh);
    IRMapping mapping;
    b.write(state, b.cloneComputation(matrix, mapping));
    for (DecodeFp8Op op : decodes)
      op.replaceAllUsesWith(Inserter(op).read(state));
  }
  return bytes;
}

int64_t quipc::keepDecodedWeights(StepEditor &editor,
                                  ArrayRef<func::FuncOp> functions,
                                  int64_t mostBytes) {
  std::vector<Weight> weights = findWeights(editor, functions);
  // Only evaluation reads these in 16 bits.
  DenseSet<StateOp> inFp8(llvm::from_range, editor.getFp8Weights());
  llvm::erase_if(weights, [&](Weight &weight) {
    return inFp8.contains(editor.getStateRead(
        stripReshapes(weight.decodes.front().getParts().front())));
  });
  llvm::sort(weights, [](const Weight &lhs, const Weight &rhs) {
    return std::pair(-lhs.getMerit(), lhs.number) <
           std::pair(-rhs.getMerit(), rhs.number);
  });
  int64_t bytes = 0;
  func::FuncOp refresh;
  for (const Weight &weight : weights) {
    if (weight.getBytes() > mostBytes - bytes)
      continue;
    if (!refresh)
      refresh = editor.appendFunction(kRefreshProgram, "decode_weights");
    bytes += weight.getBytes();
    keep(weight, editor, refresh);
  }
  bytes += keepInFp8(editor, functions, mostBytes - bytes);
  llvm::for_each(functions, eraseDeadOps);
  return bytes;
}
