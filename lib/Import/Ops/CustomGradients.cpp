//===- CustomGradients.cpp - A backward that the user wrote ---------------===//
//
// quipc.export spells an autograd.Function as its forward, then
//
//   gradients = quipc::begin_backward(outputs)
//   input_gradients = backward(gradients)
//   outputs = quipc::end_backward(outputs, gradients, inputs, input_gradients)
//
// The ops that depend on `gradients` become the body of a quip.custom_gradient.
//
//===----------------------------------------------------------------------===//

#include "Ops/Formulas.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/SetVector.h"

#include <numeric>

namespace quipc::importer {

/// No fold sees through a copy, and no other rule makes one.
static LogicalResult beginBackward(Call &call) {
  for (Tensor *output : call.tensors("outputs")) {
    if (!isFloatType(output->element))
      return call.error("it needs floats");
    Value unknown = call.b.unary<CopyOp>(
        call.b.constant(output->shape, output->element, 0));
    if (failed(call.give(unknown)))
      return failure();
  }
  call.memory.beginBackward();
  return success();
}

namespace {
/// Several outputs, as the one value that the dialect's op has. They lie side
/// by side, so that rows that they all have stay rows.
struct Packing {
  explicit Packing(ArrayRef<Tensor *> outputs) : outputs(outputs) {
    for (Tensor *output : outputs)
      rows = std::gcd(rows, output->shape.empty() ? 1 : output->shape.front());
  }

  Value pack(Call &call) const {
    if (outputs.size() == 1)
      return call.read(outputs.front());
    Type element;
    for (Tensor *output : outputs)
      element = promoteTypes(element, output->element);
    return call.b.concat(
        llvm::map_to_vector(outputs,
                            [&](Tensor *output) {
                              return call.b.reshape(
                                  call.b.convert(call.read(output), element),
                                  {rows, product(output->shape) / rows});
                            }),
        1);
  }

  SmallVector<Value> unpack(TensorBuilder &b, Value packed) const {
    if (outputs.size() == 1)
      return {packed};
    SmallVector<Value> parts;
    int64_t start = 0;
    for (Tensor *output : outputs) {
      int64_t size = product(output->shape) / rows;
      parts.push_back(
          b.convert(b.reshape(b.slice(packed, 1, start, size), output->shape),
                    output->element));
      start += size;
    }
    return parts;
  }

  ArrayRef<Tensor *> outputs;
  int64_t rows = 0;
};

/// The ops that lead from the outputs' gradients to the inputs', and what else
/// they use.
struct Backward {
  Backward(ArrayRef<Value> gradients, ArrayRef<Value> results) {
    llvm::DenseSet<Value> dependent(gradients.begin(), gradients.end());
    for (mlir::Operation *op = gradients.front().getDefiningOp(); op;
         op = op->getNextNode()) {
      if (llvm::none_of(op->getOperands(), [&](Value operand) {
            return dependent.contains(operand);
          }))
        continue;
      ops.push_back(op);
      dependent.insert_range(op->getResults());
      saved.insert_range(op->getOperands());
    }
    saved.insert_range(results);
    saved.remove_if([&](Value value) { return dependent.contains(value); });
  }

  SmallVector<mlir::Operation *> ops;
  llvm::SetVector<Value> saved;
};
} // namespace

static FailureOr<SmallVector<Value>> findPlaceholders(Call &call) {
  SmallVector<Value> placeholders;
  for (auto [gradient, output] :
       llvm::zip(call.tensors("gradients"), call.tensors("outputs")))
    if (Value value = call.read(gradient); value.getDefiningOp<CopyOp>() &&
                                           gradient->shape == output->shape &&
                                           gradient->element == output->element)
      placeholders.push_back(value);
  if (placeholders.size() != call.tensors("outputs").size())
    return call.error("its gradients are not those of begin_backward");
  return placeholders;
}

static LogicalResult endBackward(Call &call) {
  TensorBuilder &b = call.b;
  call.memory.endBackward();
  FailureOr<SmallVector<Value>> placeholders = findPlaceholders(call);
  if (failed(placeholders))
    return failure();
  SmallVector<Value> inputs, results;
  for (auto [input, gradient] :
       llvm::zip(call.tensors("inputs"), call.tensors("input_gradients"))) {
    if (input->shape != gradient->shape || !isFloatType(input->element))
      break;
    inputs.push_back(call.read(input));
    results.push_back(b.convert(call.read(gradient), input->element));
  }
  if (inputs.size() != call.tensors("inputs").size())
    return call.error("each input needs a gradient of its own shape");

  Backward backward(*placeholders, results);
  // Passes before differentiation lower these, and look for them only outside
  // bodies.
  if (llvm::any_of(backward.ops, llvm::IsaPred<CheckIndexOp, DropoutOp,
                                               AttentionOp, CustomGradientOp>))
    return call.error("the backward of an autograd.Function cannot pass the "
                      "gradient through dropout or attention, or index by it");

  Packing packing(call.tensors("outputs"));
  Value packed =
      withGradient(b, packing.pack(call), inputs, backward.saved.getArrayRef(),
                   [&](Value gradient, mlir::ValueRange saved) {
                     mlir::IRMapping mapping;
                     mapping.map(*placeholders, packing.unpack(b, gradient));
                     mapping.map(backward.saved, saved);
                     for (mlir::Operation *op : backward.ops)
                       b.builder.clone(*op, mapping);
                     return llvm::map_to_vector(results, [&](Value result) {
                       return mapping.lookup(result);
                     });
                   });
  return success(llvm::all_of(packing.unpack(b, packed), [&](Value output) {
    return succeeded(call.give(output));
  }));
}

void addCustomGradients(OpTable &table) {
  table.add("quipc::begin_backward", "Tensors outputs", beginBackward);
  table.add("quipc::end_backward",
            "Tensors outputs, Tensors gradients, Tensors inputs, Tensors "
            "input_gradients",
            endBackward);
}

} // namespace quipc::importer
