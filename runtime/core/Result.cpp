#include "core/Result.h"

#include "core/Error.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace quipc::runtime {
namespace {

constexpr int64_t noFault = std::numeric_limits<int64_t>::max();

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

template <typename Scalar>
Scalar Result::read(const fb::TensorT &tensor) const {
  size_t device = artifact->segments[tensor.segment]->device;
  Scalar value{};
  std::memcpy(&value, &completion->getStatuses()[device][tensor.offset],
              sizeof value);
  return value;
}

std::optional<std::string> Result::findFault() const {
  // A failed run's segments mean nothing.
  completion->getStatuses();
  for (const auto &check : artifact->index_checks) {
    auto position = read<int64_t>(*artifact->tensors[check->tensor]);
    if (position == noFault)
      continue;
    const char *outcome = isStep ? "; the step was not applied" : "";
    // Only a condition must be 1. Its location ends with its message.
    if (check->lower == 1)
      return fb::concat("a check failed ", check->location, outcome);
    std::string element =
        check->input < 0
            ? fb::concat("the computed index at position ", position)
            : elementName(*artifact->tensors[check->input], position);
    return fb::concat(element, " is out of range [", check->lower, ", ",
                      check->upper, ") ", check->location, outcome);
  }
  return std::nullopt;
}

std::optional<std::string> Result::takeUnreportedFault() {
  std::optional<std::string> fault = findFault();
  return fault && !reported.exchange(true) ? fault : std::nullopt;
}

void Result::requireSuccess() {
  requireReady(completion->waitUntil(deadlineIn(poll)));
  if (std::optional<std::string> fault = findFault()) {
    reported = true;
    throw Error(QUIPC_INDEX_OUT_OF_RANGE, *fault);
  }
}

quipc_metrics Result::getMetrics() {
  requireSuccess();
  quipc_metrics metrics{};
  for (const auto &tensor : artifact->tensors) {
    if (tensor->role == fb::Role::Loss)
      metrics.loss = read<double>(*tensor);
    else if (isStep && tensor->role == fb::Role::GradNorm)
      metrics.grad_norm = read<double>(*tensor);
    else if (isStep && tensor->role == fb::Role::Skipped)
      metrics.skipped = read<uint8_t>(*tensor) != 0;
  }
  return metrics;
}

double Result::getMetric(std::string_view name) {
  for (const auto &tensor : artifact->tensors) {
    if (tensor->role == fb::Role::Metric && tensor->name == name) {
      requireSuccess();
      return read<double>(*tensor);
    }
  }
  throw Error(QUIPC_INVALID_ARGUMENT, "the artifact has no metric '", name,
              "'");
}

Statuses faultlessStatuses(const Image &image) {
  Statuses statuses;
  for (size_t device = 0; device < image.artifact->devices; ++device)
    statuses.emplace_back(
        image.segment(fb::SegmentKind::Status, device).size());
  for (const auto &tensor : image.artifact->tensors)
    if (tensor->role == fb::Role::IndexFault)
      std::memcpy(&statuses[image.segmentOf(*tensor).device][tensor->offset],
                  &noFault, sizeof noFault);
  return statuses;
}

} // namespace quipc::runtime
