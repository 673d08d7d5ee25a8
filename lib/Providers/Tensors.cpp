//===- Tensors.cpp - A call's tensors, as kernels see them ----------------===//

#include "quipc/Providers/Tensors.h"
#include "dialects/Quip/FixedPointOps.h"
#include "dialects/Quip/Fp8Ops.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

int64_t Tensor::getStart() const {
  return (layout.offset - qexec::getLayoutOf(view).offset) *
         elementBytes(getElement());
}

bool Tensor::isAligned(int64_t bytes) const {
  qexec::BufferOp buffer = qexec::getBufferOf(view);
  int64_t offset = buffer.getOffset().value_or(0) +
                   layout.offset * elementBytes(getElement());
  return offset % bytes == 0 &&
         (!buffer.getPerMicroBatch() || buffer.getBytes() % bytes == 0);
}

Tensor quipc::findTensor(qexec::CallOp call, Value value) {
  if (!value)
    return {};
  if (auto operand = dyn_cast<BlockArgument>(value))
    return call.getInputs()[operand.getArgNumber()];
  return call.getOutputs()[cast<OpResult>(value).getResultNumber()];
}

GemmTensors::GemmTensors(qexec::CallOp call) {
  auto findBatch = [&](Value value) {
    Tensor tensor = findTensor(call, value);
    auto &[shape, strides, offset] = tensor.layout;
    if (shape.size() == 2) {
      strides.insert(strides.begin(),
                     tensor.layout.isDense() ? sizeOf(value) : 0);
      shape.insert(shape.begin(), 1);
    }
    return tensor;
  };
  auto findMatrices = [&](auto op) {
    lhs = findBatch(op.getLhs());
    rhs = findBatch(op.getRhs());
    addend = findBatch(op.getAddend());
    result = findBatch(op.getResult());
  };
  if (auto plain = dyn_cast<MatmulOp>(*call.getOp())) {
    findMatrices(plain);
    return;
  }
  auto findVector = [&](Value value) {
    Tensor tensor = findTensor(call, value);
    tensor.layout.shape = {sizeOf(value)};
    tensor.layout.strides = {1};
    return tensor;
  };
  if (auto fixed = dyn_cast<FixedMatmulOp>(*call.getOp())) {
    lhs = findBatch(fixed.getHigh());
    lowBytes = findBatch(fixed.getLow());
    rhs = findBatch(fixed.getRhs());
    result = findBatch(fixed);
    lhsScales = findVector(fixed.getRowScales());
    rowOffsets = findVector(fixed.getRowOffsets());
    columnOffsets = findVector(fixed.getColumnOffsets());
  } else {
    auto scaled = cast<ScaledMatmulOp>(call.getOp());
    findMatrices(scaled);
    lhsScales = findVector(scaled.getLhsScales());
    rhsScale = findVector(scaled.getRhsScale());
  }
  std::swap(rhs.layout.shape[1], rhs.layout.shape[2]);
  std::swap(rhs.layout.strides[1], rhs.layout.strides[2]);
}

AttentionTensors::AttentionTensors(qexec::CallOp call) {
  auto findShared = [&](auto op) {
    query = findTensor(call, op.getQuery());
    key = findTensor(call, op.getKey());
    value = findTensor(call, op.getValue());
    spans = findTensor(call, op.getSpans());
    seed = findTensor(call, op.getSeed());
    output = findTensor(call, op.getOutput());
    stats = findTensor(call, op.getStats());
    for (Value term : op.getTerms())
      terms.push_back(findTensor(call, term));
  };
  auto backward = dyn_cast<FusedAttentionBackwardOp>(*call.getOp());
  if (!backward) {
    auto forward = cast<FusedAttentionOp>(call.getOp());
    findShared(forward);
    sink = findTensor(call, forward.getSink());
    return;
  }
  findShared(backward);
  gradOutput = findTensor(call, backward.getGradOutput());
  OperandRange gradients = call.getOutputs();
  if (backward.getOfTerm()) {
    gradTerm = gradients.front();
    return;
  }
  if (gradients.size() == 3) {
    std::tie(gradQuery, gradKey, gradValue) =
        std::tuple(gradients[0], gradients[1], gradients[2]);
    return;
  }
  // One result has the heads of all three side by side.
  Tensor rest = gradients.front();
  auto takeHeads = [&](const Tensor &like) {
    rest.layout.shape = like.layout.shape;
    Tensor taken = rest;
    rest.layout.offset += rest.layout.shape[2] * rest.layout.strides[2];
    return taken;
  };
  gradQuery = takeHeads(query);
  gradKey = takeHeads(key);
  gradValue = takeHeads(value);
}
