//===- Call.h - One ATen call, as its rule sees it --------------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_CALL_H
#define QUIPC_LIB_IMPORT_CALL_H

#include "Memory.h"
#include "OpTable.h"

namespace quipc::importer {

using llvm::failed;
using llvm::failure;
using llvm::success;

/// Null for a type that the dialect does not have.
Type convertScalarType(mlir::MLIRContext *context, int64_t scalarType);
/// torch.promote_types.
Type promoteTypes(Type lhs, Type rhs);
/// f32 for 16-bit floats; other types stay.
Type widenType(Type element);
inline bool isFloatType(Type element) {
  return llvm::isa<mlir::FloatType>(element);
}
inline bool isBoolType(Type element) { return element.isInteger(1); }
inline bool broadcastsTo(Dims from, Dims to) {
  return broadcastShapes(from, to) == Shape(to);
}
/// "[2, 3]".
std::string describe(Dims shape);
std::string describe(Type element);

/// What lasts from one call of a function to the next.
struct Context {
  explicit Context(mlir::Block &block) : memory(block) {}

  Memory memory;
  bool gradEnabled = true;
  /// Null while autocast is off.
  Type autocastType;
  /// How many ops draw random numbers so far.
  int64_t streams = 0;
  /// The convolutions and poolings, whose results are channels-last.
  llvm::DenseSet<Value> channelsLast;
};

/// Checks a node's arguments against an op's signature, applies autocast and
/// runs the op's rule. What the signature says holds by the time the rule runs;
/// the rule checks the rest, since TensorBuilder checks nothing.
class Call {
public:
  Call(Context &context, TensorBuilder builder, const Node &node,
       ArrayRef<const TensorRecord *> records)
      : context(context), memory(context.memory), b(builder), node(node),
        records(records) {}

  /// `scope` holds every tensor that the node names.
  LogicalResult run(OpTable::Match op, const llvm::StringMap<Tensor *> &scope);
  ArrayRef<Tensor *> getResults() const { return results; }
  StringRef getError() const { return message; }

  // Arguments, by their names in the signature.

  /// Not None.
  bool has(StringRef name) const;
  bool isNumber(StringRef name) const { return argument(name).isNumber(); }
  const Argument &argument(StringRef name) const;
  int64_t integer(StringRef name) const { return argument(name).integer; }
  double number(StringRef name) const { return argument(name).number; }
  bool flag(StringRef name) const { return integer(name) != 0; }
  Dims integers(StringRef name) const { return argument(name).integers; }
  ArrayRef<double> numbers(StringRef name) const {
    return argument(name).numbers;
  }
  StringRef text(StringRef name) const { return argument(name).text; }
  Type dtype(StringRef name, Type ifNone = {}) const;
  ArrayRef<Tensor *> tensors(StringRef name) const;
  Tensor *tensor(StringRef name) const { return tensors(name).front(); }
  /// Null for None.
  Value value(StringRef name);
  /// By position, for rules that serve ops with differing names.
  Value valueAt(size_t position) {
    return value(bindings[position].parameter->name);
  }
  Value read(Tensor *tensor) { return memory.read(b, tensor); }
  /// A tensor converted to `element`, or a number as a constant of that type.
  Value as(StringRef name, Type element);
  /// In the operands' common type.
  Value operand(StringRef name) { return as(name, commonType); }
  /// Likewise, but in f32 if that is 16 bits wide. Numbers are not rounded to
  /// 16 bits first.
  Value wideOperand(StringRef name);
  /// Counts `dim` from 0, or fails if it is no dimension of that rank.
  LogicalResult wrapDim(int64_t &dim, int64_t rank);

  // Results.

  const TensorRecord &recorded() const { return *records.front(); }
  Type recordedType() const;
  /// torch.get_default_dtype() during the export.
  Type defaultFloatType() const;
  /// To be called before building a tensor whose shape comes from arguments.
  LogicalResult expectShape(Dims shape);
  /// Likewise for a number of results.
  LogicalResult expectResults(size_t count);
  /// Likewise for a shape between the arguments and the results.
  LogicalResult expectCountable(Dims shape);
  /// Likewise before a loop that builds ops `count` times.
  LogicalResult expectFewSteps(int64_t count);
  /// Appends a result that has memory of its own.
  LogicalResult give(Value value);
  /// Likewise, in the operands' common type.
  LogicalResult giveRounded(Value value) {
    return give(b.convert(value, commonType));
  }
  /// Appends a result that is a view of an argument.
  LogicalResult giveView(Tensor *view);
  /// Appends a copy in place of a view of `base`. Neither may change
  /// afterwards.
  LogicalResult giveCopyForView(Tensor *base, Value value);
  /// Appends an argument itself, which keeps its gradient even under no_grad.
  LogicalResult giveArgument(Tensor *tensor);
  LogicalResult write(Tensor *tensor, Value value);
  LogicalResult error(const Twine &reason);

  Context &context;
  Memory &memory;
  TensorBuilder b;
  const Node &node;
  /// What the signature's operands promote and broadcast to.
  Type commonType;
  Shape commonShape;

private:
  struct Binding {
    const Parameter *parameter;
    Argument argument;
    SmallVector<Tensor *, 1> tensors;
  };

  const Binding &find(StringRef name) const;
  LogicalResult bind(OpTable::Match match,
                     const llvm::StringMap<Tensor *> &scope);
  LogicalResult check(Binding &binding);
  LogicalResult checkDims(Binding &binding);
  void autocast(Autocast policy);
  LogicalResult promoteOperands();
  LogicalResult writeResultInPlace();
  LogicalResult checkResults();

  ArrayRef<const TensorRecord *> records;
  std::vector<Binding> bindings;
  SmallVector<Tensor *> results;
  std::string message;
};

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_CALL_H
