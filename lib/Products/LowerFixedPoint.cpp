//===- LowerFixedPoint.cpp - Products with a lattice, in whole numbers ----===//
//
// Hopper runs large GEMMs at its power limit, so their time is their energy.
// Two passes over bytes take the cycles of one pass over bf16, and about 15%
// less energy if no number is negative, as no sign then ripples through a sum.
// So both operands get an offset, which the kernel takes out again.
//
//===----------------------------------------------------------------------===//

#include "dialects/Quip/FixedPointOps.h"
#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/QuantOps.h"
#include "kernels/Arguments.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Target/Cards.h"
#include "quipc/Transforms/StepEditor.h"

#include <map>

namespace quipc {
#define GEN_PASS_DEF_LOWERFIXEDPOINTPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
namespace products = hopper::products;

/// What an activation of zero becomes. A row has 14 bits.
static constexpr int64_t kZero = 1 << 13;
/// With fewer steps up to a row's largest element, bf16 would be finer.
static constexpr int64_t kFewestSteps = 1 << 11;
/// Shorter sums leave the GPU below its power limit.
static constexpr int64_t kLeastDepth = 2048;
/// Of the SMs' time. Below it, cuBLASLt's smaller tiles win.
static constexpr double kLeastUse = 0.85;
/// From here on, an f32's lowest bits count in ones.
static constexpr double kWholeFloats = 0x1p23;
/// Below 16 of these, an e4m3's bits do likewise.
static constexpr double kLeastFp8 = 0x1p-9;

namespace {
/// A product of transformed rows with a frozen matrix on a grid.
struct Match {
  int64_t getDepth() const { return shapeOf(product->getOperand(0)).back(); }
  /// No sum may overflow, whatever the numbers.
  int64_t countSteps() const {
    return std::min(kZero - 1, INT32_MAX / ((grid.levels - 1) * getDepth()));
  }

  MatmulOp product;
  DecodeOp decode;
  Grid grid;
  /// Whether the sum runs over the encoded matrix's rows.
  bool isTransposed;
};

class Lowering {
public:
  explicit Lowering(ModuleOp module)
      : editor(module), card(TargetAttr::of(module).findCard()) {}

  void run() {
    for (func::FuncOp function : editor.getLossFunctions()) {
      for (MatmulOp product : function.getOps<MatmulOp>())
        if (std::optional<Match> found = match(product))
          product.replaceAllUsesWith(lower(*found));
      if (refresh)
        eraseDeadOps(function);
    }
  }

private:
  bool fillsCard(int64_t rows, int64_t columns) const {
    int64_t tileRows = int64_t{products::clusterBlocks} * products::tileRows,
            tiles = llvm::divideCeilSigned(rows, tileRows) *
                    llvm::divideCeilSigned(columns, products::tileColumns),
            atOnce = card.limits.multiprocessors / products::clusterBlocks,
            paid = llvm::divideCeilSigned(tiles, atOnce) * atOnce * tileRows *
                   products::tileColumns;
    return static_cast<double>(rows * columns) >=
           kLeastUse * static_cast<double>(paid);
  }

  std::optional<Match> match(MatmulOp product) {
    Value lhs = product.getLhs(), rhs = product.getRhs();
    auto transpose = rhs.getDefiningOp<TransposeOp>();
    auto decode =
        (transpose ? transpose.getInput() : rhs).getDefiningOp<DecodeOp>();
    // The transform leaves no outlier that would take a row's bits.
    auto transform = stripReshapes(lhs).getDefiningOp<HadamardOp>();
    if (!decode || !transform || rankOf(lhs) != 2 || product.getAddend() ||
        !elementOf(lhs).isBF16() || !elementOf(product).isBF16() ||
        shapeOf(transform).back() != shapeOf(lhs).back() ||
        editor.identifyFrozen(decode).empty())
      return std::nullopt;
    std::optional<Grid> grid = findGrid(decode.getCodec());
    if (!grid)
      return std::nullopt;
    Match found = {product, decode, *grid, !transpose};
    if (found.getDepth() < kLeastDepth || found.countSteps() < kFewestSteps ||
        !fillsCard(shapeOf(product)[0], shapeOf(product)[1]))
      return std::nullopt;
    return found;
  }

  StateOp keep(StringRef label, Location location,
               function_ref<Value(Inserter &)> build) {
    if (!refresh)
      refresh = editor.appendFunction(kRefreshProgram, "sum_weights");
    Inserter b = Inserter::atEnd(refresh);
    b.location = location;
    Value value = build(b);
    StateOp state = editor.addState(Role::Internal, label, typeOf(value));
    b.write(state, value);
    return state;
  }

  /// What the activations' offset adds to each column, negated.
  StateOp getColumnOffsets(Match found) {
    StateOp &state = columnOffsets[{editor.identifyFrozen(found.decode),
                                    found.isTransposed}];
    if (!state)
      state = keep("offsets", found.decode.getLoc(), [&](Inserter &b) {
        IRMapping mapping;
        Value weights = b.widen(b.cloneComputation(found.decode, mapping));
        Value levels =
            b.mul(b.sub(weights, found.grid.least), 1 / found.grid.step);
        Value sums = b.reduce(ReduceKind::Sum, levels, {!found.isTransposed});
        return b.convert(b.mul(sums, -kZero), b.builder.getI32Type());
      });
    return state;
  }

  Value decodeLevels(Inserter &b, Match found) {
    StateOp &scale = scales[found.decode.getCodecAttr()];
    if (!scale)
      scale = keep("scale", b.location, [&](Inserter &early) {
        return early.constant({}, early.builder.getF32Type(),
                              found.grid.step / kLeastFp8);
      });
    auto type =
        RankedTensorType::get({shapeOf(found.product)[1], found.getDepth()},
                              Float8E4M3FNType::get(b.builder.getContext()));
    return b.create<DecodeFp8Op>(type, b.read(scale), found.decode.getParts(),
                                 found.decode.getCodec(),
                                 found.decode.getNumbers(), found.isTransposed,
                                 llvm::APFloat(-found.grid.least));
  }

  Value lower(Match found) {
    Value lhs = found.product.getLhs();
    // Beside the producer, whose kernel these will share.
    Inserter rows(lhs.getDefiningOp()->getNextNode());
    rows.location = lhs.getLoc();
    Value wide = rows.widen(lhs),
          largest = rows.reduceRows(ReduceKind::Max, rows.unary<AbsOp>(wide));
    Value step = rows.binary<MaxOp>(
        rows.mul(largest, 1 / static_cast<double>(found.countSteps())),
        std::numeric_limits<float>::min());
    Value counted =
        rows.add(rows.mul(wide, rows.div(1.0, step)), kWholeFloats + kZero);
    auto takeByte = [&](int64_t place) {
      return rows.create<ByteOp>(typeOf(lhs).clone(rows.builder.getI8Type()),
                                 counted, place);
    };
    Value high = takeByte(1), low = takeByte(0);
    // Of the rounded numbers, or the weights' offset would magnify their
    // errors.
    Value sums = rows.reduceRows(ReduceKind::Sum,
                                 rows.sub(counted, kWholeFloats + kZero));
    Value rowScales = rows.mul(step, found.grid.step),
          rowOffsets = rows.mul(rows.mul(sums, found.grid.least), step);

    Inserter b(found.product);
    Value levels = decodeLevels(b, found);
    return b.create<FixedMatmulOp>(found.product.getType(), high, low, levels,
                                   b.read(getColumnOffsets(found)), rowScales,
                                   rowOffsets);
  }

  StepEditor editor;
  target::Card card;
  func::FuncOp refresh;
  std::map<std::pair<StepEditor::FrozenKey, bool>, StateOp> columnOffsets;
  DenseMap<StringAttr, StateOp> scales;
};

struct LowerFixedPointPass
    : quipc::impl::LowerFixedPointPassBase<LowerFixedPointPass> {
  void runOnOperation() override {
    TargetAttr target = TargetAttr::of(getOperation());
    if (target.getBackend() == Backend::Cuda &&
        llvm::is_contained(target.findCard().getGeneration().providers,
                           "hopper-gemm"))
      Lowering(getOperation()).run();
  }
};
} // namespace
