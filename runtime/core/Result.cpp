#include "core/Result.h"

#include "core/Error.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace quipc::runtime {
namespace {

constexpr int64_t noFault = std::numeric_limits<int64_t>::max();

template <typename Scalar>
Scalar read(std::span<const std::byte> status, const fb::TensorT &tensor) {
  Scalar value{};
  std::memcpy(&value, &status[tensor.offset], sizeof value);
  return value;
}

/// Prints as `input_ids[1, 7]`.
std::string elementName(const fb::TensorT &input, int64_t position) {
  std::vector<int64_t> index(input.shape.size());
  for (size_t axis = index.size(); axis-- > 0;) {
    int64_t extent = std::max<int64_t>(input.shape[axis], 1);
    index[axis] = position % extent;
    position /= extent;
  }
  return index.empty() ? input.name : input.name + fb::listText(index);
}

} // namespace

std::optional<std::string> Result::findFault() const {
  std::span<const std::byte> status = completion->wait();
  for (const auto &check : artifact->index_checks) {
    auto position = read<int64_t>(status, *artifact->tensors[check->tensor]);
    if (position == noFault)
      continue;
    std::string element =
        check->input < 0
            ? fb::concat("the computed index at position ", position)
            : elementName(*artifact->tensors[check->input], position);
    return fb::concat(element, " is out of range [", check->lower, ", ",
                      check->upper, ") at ", check->location,
                      isStep ? "; the step was not applied" : "");
  }
  return std::nullopt;
}

std::optional<std::string> Result::takeUnreportedFault() {
  std::optional<std::string> fault = findFault();
  return fault && !reported.exchange(true) ? fault : std::nullopt;
}

quipc_metrics Result::wait() {
  if (std::optional<std::string> fault = findFault()) {
    reported = true;
    throw Error(QUIPC_INDEX_OUT_OF_RANGE, *fault);
  }
  std::span<const std::byte> status = completion->wait();
  quipc_metrics metrics{};
  for (const auto &tensor : artifact->tensors) {
    if (tensor->role == fb::Role::Loss)
      metrics.loss = read<double>(status, *tensor);
    else if (isStep && tensor->role == fb::Role::GradNorm)
      metrics.grad_norm = read<double>(status, *tensor);
    else if (isStep && tensor->role == fb::Role::Skipped)
      metrics.skipped = read<uint8_t>(status, *tensor) != 0;
  }
  return metrics;
}

std::vector<std::byte> faultlessStatus(const Image &image) {
  std::vector<std::byte> status(image.segment(fb::SegmentKind::Status).size());
  for (const auto &tensor : image.artifact->tensors)
    if (tensor->role == fb::Role::IndexFault)
      std::memcpy(&status[tensor->offset], &noFault, sizeof noFault);
  return status;
}

} // namespace quipc::runtime
