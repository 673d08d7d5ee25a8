//===- ChannelsLast.cpp - Spares convolutions their transposes ------------===//

#include "ChannelsLast.h"

#include "Memory.h"
#include "llvm/ADT/TypeSwitch.h"

namespace quipc::importer {

static Shape permute(Dims items, Dims permutation) {
  return llvm::map_to_vector<4>(permutation,
                                [&](int64_t dim) { return items[dim]; });
}

/// `x` transposed, as a reshape where no element moves, and before any
/// broadcast.
static Value rearrange(TensorBuilder &b, Value x, Dims permutation) {
  Shape shape = permute(shapeOf(x), permutation);
  if (auto broadcast = x.getDefiningOp<BroadcastOp>())
    return b.broadcast(rearrange(b, broadcast.getInput(), permutation), shape);
  Shape moved(permutation);
  llvm::erase_if(moved, [&](int64_t dim) { return shapeOf(x)[dim] == 1; });
  if (!x.getDefiningOp<TransposeOp>() && llvm::is_sorted(moved))
    return b.reshape(x, shape);
  return b.transpose(x, permutation);
}

namespace {
/// A value, as a transpose of one that is better to store.
struct Stored {
  Value value;
  Shape permutation;
};

/// Builds an op anew, on its operands as they are stored.
class Mover {
public:
  /// The stored dimension of the operands' dimension i is `permutation[i]`.
  Mover(TensorBuilder &b, Dims permutation)
      : b(b), permutation(permutation),
        inverse(invertPermutation(permutation)) {}

  /// A null value if the op depends on the order of dimensions.
  Stored move(mlir::Operation *op) {
    if (auto reshape = llvm::dyn_cast<ReshapeOp>(op))
      return moveReshape(reshape);
    return {moveWithinRank(op), permutation};
  }

private:
  Value stored(Value x) { return rearrange(b, x, inverse); }

  Value moveWithinRank(mlir::Operation *op) {
    if (op->hasTrait<mlir::OpTrait::Elementwise>() ||
        llvm::isa<DropoutOp, BroadcastOp>(op))
      return cloneOnStored(op)->getResult(0);
    return llvm::TypeSwitch<mlir::Operation *, Value>(op)
        .Case<SliceOp, ConcatOp, GatherOp>([&](auto along) {
          auto clone = llvm::cast<decltype(along)>(cloneOnStored(along));
          clone.setDim(permutation[along.getDim()]);
          return clone.getResult();
        })
        .Case([&](ReduceOp reduce) {
          Shape dims = permute(permutation, reduce.getDims());
          llvm::sort(dims);
          return b.reduce(reduce.getKind(), stored(reduce.getInput()), dims);
        })
        .Case(
            [&](CustomGradientOp custom) { return moveCustomGradient(custom); })
        .Default(Value());
  }

  mlir::Operation *cloneOnStored(mlir::Operation *op) {
    SmallVector<Value> operands = llvm::map_to_vector(
        op->getOperands(), [&](Value x) { return stored(x); });
    mlir::Operation *clone = b.builder.clone(*op);
    clone->setOperands(operands);
    Value result = clone->getResult(0);
    result.setType(typeOf(result).clone(permute(shapeOf(result), inverse)));
    return clone;
  }

  /// The body goes on seeing the gradient as it did.
  Value moveCustomGradient(CustomGradientOp op) {
    if (rankOf(op) != std::ssize(permutation))
      return {};
    Value value = stored(op.getValue());
    auto clone = llvm::cast<CustomGradientOp>(b.builder.clone(*op));
    clone.getValueMutable().assign(value);
    clone.getResult().setType(typeOf(value));
    Value gradient = clone.getBody()->getArgument(0);
    gradient.setType(value.getType());
    auto inside = mlir::OpBuilder::atBlockBegin(clone.getBody());
    auto restored = TransposeOp::create(inside, op.getLoc(), op.getType(),
                                        gradient, permutation);
    gradient.replaceAllUsesExcept(restored, restored);
    return clone;
  }

  /// Works if the dimensions that it merges are neighbours in storage too.
  Stored moveReshape(ReshapeOp op) {
    Value input = stored(op.getInput());
    StridedLayout view = StridedLayout::dense(shapeOf(input));
    view.shape = permute(view.shape, permutation);
    view.strides = permute(view.strides, permutation);
    std::optional<StridedLayout> reshaped = view.reshape(shapeOf(op));
    if (!reshaped)
      return {};
    // A dimension of size 1 stays just before the one that follows it.
    Shape strides = reshaped->strides;
    for (int64_t dim : llvm::reverse(llvm::seq(rankOf(op))))
      if (shapeOf(op)[dim] == 1)
        strides[dim] = dim == 0               ? sizeOf(op)
                       : dim + 1 < rankOf(op) ? strides[dim + 1]
                                              : 1;
    Shape order = llvm::to_vector<4>(llvm::seq(rankOf(op)));
    llvm::sort(order, [&](int64_t lhs, int64_t rhs) {
      return std::pair(strides[rhs], lhs) < std::pair(strides[lhs], rhs);
    });
    return {b.reshape(input, permute(shapeOf(op), order)),
            invertPermutation(order)};
  }

  TensorBuilder &b;
  Shape permutation, inverse;
};
} // namespace

/// Models that mix convolutions with layers over the last dimension permute by
/// hand.
static bool makesChannelsFirst(TransposeOp op) {
  return op.getPermutation() == Dims{0, 3, 1, 2} ||
         op.getPermutation() == Dims{0, 4, 1, 2, 3};
}

void keepChannelsLast(mlir::Block &block,
                      const llvm::DenseSet<Value> &sources) {
  if (sources.empty())
    return;
  // Ops are replaced but not erased, so that no new value takes the place of
  // one of these.
  llvm::DenseSet<Value> keep = sources;
  auto findMovable = [&](mlir::Operation &op) -> TransposeOp {
    for (Value operand : op.getOperands()) {
      auto transpose = operand.getDefiningOp<TransposeOp>();
      if (transpose && (keep.contains(transpose.getInput()) ||
                        makesChannelsFirst(transpose)))
        return transpose;
    }
    return {};
  };
  for (mlir::Operation &op : block) {
    if (op.getNumResults() != 1 || op.use_empty())
      continue;
    mlir::OpBuilder builder(&op);
    TensorBuilder b(builder, op.getLoc());
    Value result = op.getResult(0);
    if (auto transpose = llvm::dyn_cast<TransposeOp>(op)) {
      if (transpose.getInput().getDefiningOp<TransposeOp>())
        result.replaceAllUsesWith(
            b.transpose(transpose.getInput(), transpose.getPermutation()));
    } else if (TransposeOp movable = findMovable(op)) {
      auto [value, permutation] = Mover(b, movable.getPermutation()).move(&op);
      if (!value)
        continue;
      keep.insert(value);
      result.replaceAllUsesWith(rearrange(b, value, permutation));
    }
  }
}

} // namespace quipc::importer
