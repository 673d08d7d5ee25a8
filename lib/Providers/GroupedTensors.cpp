//===- GroupedTensors.cpp - A grouped product, as kernels see it ----------===//

#include "GroupedTensors.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// How many adjacent rows are one in memory, and the stride between those.
static std::pair<int, int64_t> getRowSpacing(const Tensor &rows) {
  const auto &[shape, strides, offset] = rows.layout;
  if (shape.size() == 3 && strides[1] == 0)
    return {shape[1], strides[0]};
  return {1, strides[shape.size() - 2]};
}

bool GroupedTensors::takes(Operation *op) {
  return isGroupedProduct(op) ||
         isa<ScaledGroupedMatmulOp, ScaledGroupedOuterOp>(op);
}

void GroupedTensors::describeScaled(qexec::CallOp call) {
  ArrayRef<int64_t> own = lhs.layout.shape, shape = result.layout.shape;
  form = {.isOuter = isa<ScaledGroupedOuterOp>(*call.getOp()),
          .isTransposed = true,
          .isRouted = true,
          .lhsShare = 1,
          .rhsShare = 1,
          .isFp8 = true};
  problem.lhsStride = problem.rhsStride = own.back();
  problem.columns = static_cast<int>(shape[2]);
  if (auto outer = dyn_cast<ScaledGroupedOuterOp>(*call.getOp())) {
    addend = findTensor(call, outer.getAddend());
    scale = findTensor(call, outer.getScale());
    problem.groups = static_cast<int>(shape[0]);
    problem.rows =
        static_cast<int>(countRoutedRows(outer.getRoute(), shape[0]));
    problem.lhsColumns = static_cast<int>(shape[1]);
    return;
  }
  auto op = cast<ScaledGroupedMatmulOp>(call.getOp());
  scales = findTensor(call, op.getLhsScales());
  scale = findTensor(call, op.getRhsScale());
  form.lhsShare = static_cast<int>(shape[1] / own[1]);
  problem.groups = static_cast<int>(rhs.layout.shape[0]);
  problem.rows = static_cast<int>(shape[0] * shape[1]);
  problem.lhsColumns = static_cast<int>(own[2]);
  problem.groupStride = rhs.layout.strides[0];
}

GroupedTensors::GroupedTensors(qexec::CallOp call)
    : lhs(call.getInputs()[0]), rhs(call.getInputs()[1]),
      route(call.getInputs()[2]), result(call.getOutputs()[0]) {
  if (!isGroupedProduct(call.getOp())) {
    describeScaled(call);
    return;
  }
  ArrayRef<int64_t> shape = lhs.layout.shape;
  form.isRouted = shape.size() == 3;
  problem.rows = static_cast<int>(llvm::product_of(shape.drop_back()));
  problem.lhsColumns = static_cast<int>(shape.back());
  problem.columns = static_cast<int>(result.layout.shape.back());
  std::tie(form.lhsShare, problem.lhsStride) = getRowSpacing(lhs);
  if (auto outer = dyn_cast<GroupedOuterOp>(*call.getOp())) {
    form.isOuter = true;
    addend = findTensor(call, outer.getAddend());
    problem.groups = static_cast<int>(outer.countGroups());
    std::tie(form.rhsShare, problem.rhsStride) = getRowSpacing(rhs);
    return;
  }
  auto op = cast<GroupedMatmulOp>(call.getOp());
  form.isTransposed = op.getTransposed();
  form.rhsShare = 1;
  problem.groups = static_cast<int>(op.countGroups());
  problem.rhsStride = rhs.layout.strides[form.isRouted];
  problem.groupStride = form.isRouted ? rhs.layout.strides[0] : 0;
}

bool GroupedTensors::suitsTensorCores() const {
  constexpr int64_t kChunkBytes = 16, kChunkColumns = 8;
  return (form.isFp8 || isHalf(lhs.getElement())) &&
         llvm::all_of(ArrayRef{lhs, rhs, addend, result},
                      [](const Tensor &tensor) {
                        return !tensor || tensor.isAligned(kChunkBytes);
                      }) &&
         llvm::all_of(
             ArrayRef<int64_t>{problem.lhsColumns, problem.columns,
                               problem.lhsStride, problem.rhsStride,
                               problem.groupStride},
             [](int64_t elements) { return elements % kChunkColumns == 0; });
}

int64_t GroupedTensors::countTiles(int64_t tileRows,
                                   int64_t tileColumns) const {
  using llvm::divideCeilSigned;
  return (form.isOuter
              ? problem.groups * divideCeilSigned(problem.lhsColumns, tileRows)
              : divideCeilSigned(problem.rows, tileRows) + problem.groups - 1) *
         divideCeilSigned(problem.columns, tileColumns);
}

Offer::Launch GroupedTensors::launch(ExternalKernel kernel) const {
  Offer::Launch launch = {
      std::move(kernel), {lhs.view, rhs.view, route.view}, {result.view}};
  for (const Tensor &optional : {addend, scales, scale})
    if (optional)
      launch.inputs.push_back(optional.view);
  return launch;
}

void GroupedTensors::describe(grouped::Problem &field,
                              KernelArguments &arguments) const {
  field = problem;
  auto point = [&](const auto &pointer, const Tensor &tensor) {
    arguments.point(static_cast<const void *>(&pointer), tensor);
  };
  point(field.lhs, lhs);
  point(field.rhs, rhs);
  point(field.addend, addend);
  point(field.result, result);
  point(field.scales, scales);
  point(field.scale, scale);
  if (form.isRouted)
    point(field.table, route);
  else
    point(field.count, route);
}

std::string quipc::printForm(grouped::Form form) {
  return llvm::formatv(
      "constexpr quipc::grouped::Form form = {{{0}, {1}, {2}, {3}, {4}, {5}};",
      form.isOuter, form.isTransposed, form.isRouted, form.lhsShare,
      form.rhsShare, form.isFp8);
}
