//===- TensorBuilder.h - Builds quip ops like array code --------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_TENSORBUILDER_H
#define QUIPC_DIALECTS_QUIP_TENSORBUILDER_H

#include "dialects/Quip/QuipOps.h"

namespace quipc::quip {

/// The shape that both broadcast to by NumPy's rules, if there is one.
std::optional<Shape> broadcastShapes(llvm::ArrayRef<int64_t> lhs,
                                     llvm::ArrayRef<int64_t> rhs);

/// Builds and folds quip ops at one location. Elementwise ops broadcast by
/// NumPy's rules, but never change an element type. Dimensions count from 0.
class TensorBuilder {
public:
  using Value = mlir::Value;
  using Dims = llvm::ArrayRef<int64_t>;

  /// A tensor, or a number that takes the element type of the tensor beside it.
  struct Operand {
    Operand(Value value) : value(value) {}
    template <typename T>
    Operand(mlir::detail::TypedValue<T> value) : value(value) {}
    Operand(double number) : number(number) {}
    Value value;
    double number = 0;
  };

  TensorBuilder(mlir::OpBuilder &builder, mlir::Location location)
      : builder(builder), location(location) {}

  template <typename OpT, typename... Args>
  Value create(Args &&...args) {
    return builder.createOrFold<OpT>(location, std::forward<Args>(args)...);
  }

  Value constant(Dims shape, mlir::Type element, double number);
  Value integer(Dims shape, mlir::Type element, int64_t number);
  Value constantLike(Value like, double number) {
    return constant(shapeOf(like), elementOf(like), number);
  }
  /// The number that leaves a sum, max or min unchanged.
  Value identity(ReduceKind kind, Dims shape, mlir::Type element);
  /// Row-major positions, as i64.
  Value iota(Dims shape);
  /// Each element's index along `dim`, as i64.
  Value iota(Dims shape, int64_t dim);
  Value read(StateOp state);
  void write(StateOp state, Value value,
             std::optional<ReduceKind> combine = {});

  Value reshape(Value input, Dims shape);
  /// Adds leading dimensions where `shape` has more.
  Value broadcast(Value input, Dims shape);
  Value transpose(Value input, Dims permutation);
  Value swapDims(Value input, int64_t first, int64_t second);
  /// Swaps the last two dimensions.
  Value transposeMatrix(Value input) {
    return swapDims(input, rankOf(input) - 2, rankOf(input) - 1);
  }
  Value slice(Value input, int64_t dim, int64_t start, int64_t size,
              int64_t step = 1);
  /// Rearranges `input` as the op `view` does its own.
  Value applyView(mlir::Operation *view, Value input);
  Value concat(mlir::ValueRange inputs, int64_t dim);
  Value pad(Value input, int64_t dim, int64_t before, int64_t after,
            double number = 0);
  /// Undoes `slice`: spreads `input` over `size` positions, with zeros between.
  Value unslice(Value input, int64_t dim, int64_t start, int64_t size,
                int64_t step = 1);
  Value gather(Value input, Value indices, int64_t dim);
  Value scatterAdd(Value input, Value indices, Value updates, int64_t dim);

  Value convert(Value input, mlir::Type element);
  /// 16-bit floats become f32; other types stay.
  Value widen(Value input);

  template <typename OpT>
  Value unary(Value input) {
    return create<OpT>(input.getType(), input);
  }
  template <typename OpT>
  Value binary(Operand lhs, Operand rhs) {
    auto [left, right] = match(lhs, rhs);
    return create<OpT>(left.getType(), left, right);
  }
  Value add(Operand lhs, Operand rhs) { return binary<AddOp>(lhs, rhs); }
  Value sub(Operand lhs, Operand rhs) { return binary<SubOp>(lhs, rhs); }
  Value mul(Operand lhs, Operand rhs) { return binary<MulOp>(lhs, rhs); }
  Value div(Operand lhs, Operand rhs) { return binary<DivOp>(lhs, rhs); }
  Value both(Value lhs, Value rhs) { return binary<AndOp>(lhs, rhs); }
  Value either(Value lhs, Value rhs) { return binary<OrOp>(lhs, rhs); }
  Value logicalNot(Value input) { return binary<XorOp>(input, 1.0); }
  Value compare(Comparison comparison, Operand lhs, Operand rhs);
  Value select(Value condition, Operand onTrue, Operand onFalse);

  /// Keeps `dims` with size 1. Works in f32 for 16-bit floats, and rounds back.
  Value reduce(ReduceKind kind, Value input, Dims dims);
  Value reduceRows(ReduceKind kind, Value input) {
    return reduce(kind, input, {rankOf(input) - 1});
  }
  /// Gives a tensor of rank 0.
  Value reduceAll(ReduceKind kind, Value input);
  /// Undoes a broadcast from `shape`, which has the input's rank.
  Value sumTo(Value input, Dims shape);
  /// The addend is broadcast. The result's element type defaults to the
  /// operands'.
  Value matmul(Value lhs, Value rhs, Value addend = {},
               mlir::Type element = {});

  mlir::OpBuilder &builder;
  mlir::Location location;

private:
  std::pair<Value, Value> match(Operand lhs, Operand rhs);
};

/// Appends a state to the module, under a symbol that `symbols` does not have
/// yet.
StateOp createState(mlir::SymbolTable &symbols, mlir::Location location,
                    Role role, llvm::StringRef label,
                    mlir::RankedTensorType type, int64_t copies = 1);

} // namespace quipc::quip

#endif // QUIPC_DIALECTS_QUIP_TENSORBUILDER_H
