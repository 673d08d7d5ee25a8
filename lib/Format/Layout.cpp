#include "quipc/Format/Layout.h"

#include <algorithm>

namespace quipc::fb {

size_t groupCount(const ArtifactT &artifact) {
  size_t columns = artifact.hyperparameter_names.size();
  return columns == 0 ? 0 : artifact.hyperparameters.size() / columns;
}

size_t elementBytes(DType dtype) {
  switch (dtype) {
  case DType::Bool:
  case DType::U8:
  case DType::I8:
  case DType::E4M3:
    return 1;
  case DType::I16:
  case DType::F16:
  case DType::BF16:
    return 2;
  case DType::I32:
  case DType::F32:
    return 4;
  case DType::I64:
  case DType::F64:
    break;
  }
  return 8;
}

size_t tensorBytes(const TensorT &tensor) {
  size_t bytes = elementBytes(tensor.dtype);
  for (int64_t extent : tensor.shape)
    bytes *= extent;
  return bytes;
}

size_t storedBytes(const TensorT &tensor) {
  return tensor.shard_elements != 0
             ? tensor.shard_elements * elementBytes(tensor.dtype)
             : tensorBytes(tensor);
}

Share shareOf(const TensorT &tensor, size_t rank) {
  size_t bytes = tensorBytes(tensor), stored = storedBytes(tensor);
  if (tensor.shard_elements == 0)
    return {0, bytes, 0};
  size_t first = tensor.first_element * elementBytes(tensor.dtype),
         begin = std::clamp(rank * stored, first, first + bytes),
         end = std::clamp((rank + 1) * stored, first, first + bytes);
  return {begin - first, end - begin, begin < end ? begin - rank * stored : 0};
}

int64_t elementCount(const ViewT &view) {
  int64_t count = 1;
  for (int64_t extent : view.shape)
    count *= extent;
  return count;
}

TensorIdentity identityOf(const TensorT &tensor) {
  return {tensor.role, tensor.name, tensor.variant};
}

std::pair<std::string_view, std::string_view>
splitProgramName(std::string_view name) {
  size_t colon = name.find(':');
  if (colon == std::string_view::npos)
    return {name, {}};
  return {name.substr(0, colon), name.substr(colon + 1)};
}

bool isLink(Operation operation) {
  return operation == Operation::Send || operation == Operation::Receive ||
         isCollective(operation) || operation == Operation::Agree;
}

bool isCollective(Operation operation) {
  return operation == Operation::AllReduce ||
         operation == Operation::AllGather ||
         operation == Operation::ReduceScatter;
}

bool isDense(const ViewT &view) {
  int64_t stride = 1;
  for (size_t axis = view.shape.size(); axis-- > 0;) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride)
      return false;
    stride *= view.shape[axis];
  }
  return true;
}

MatrixLayout matrixLayout(const ViewT &view) {
  size_t rowAxis = view.shape.size() - 2, columnAxis = rowAxis + 1;
  for (bool rowMajor : {true, false}) {
    size_t outer = rowMajor ? rowAxis : columnAxis;
    size_t inner = rowMajor ? columnAxis : rowAxis;
    // The stride of an axis with one element is never used.
    int64_t leading =
        view.shape[outer] == 1 ? view.shape[inner] : view.strides[outer];
    if ((view.shape[inner] == 1 || view.strides[inner] == 1) &&
        leading >= view.shape[inner])
      return {rowMajor, leading};
  }
  return {true, 0};
}

} // namespace quipc::fb
