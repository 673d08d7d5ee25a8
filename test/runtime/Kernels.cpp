// Stand-ins for generated CPU kernels.

#include <cmath>
#include <cstdint>
#include <thread>

#define KERNEL extern "C" __attribute__((visibility("default"))) void

namespace {

template <typename Element>
Element *operand(void *const *operands, int index) {
  return static_cast<Element *>(operands[index]);
}

} // namespace

/// Operands: ids[2][3], a fault. The ids must be in [0, 10).
KERNEL checkIds(void *const *operands, int64_t, int64_t) {
  const auto *ids = operand<int64_t>(operands, 0);
  int64_t &fault = *operand<int64_t>(operands, 1);
  fault = INT64_MAX;
  for (int64_t position = 5; position >= 0; --position)
    if (ids[position] < 0 || ids[position] >= 10)
      fault = position;
}

/// Operands: ids, a fault, the hyperparameters, a frozen factor, a weight, the
/// loss, the gradient's norm.
KERNEL update(void *const *operands, int64_t, int64_t) {
  auto gradient = static_cast<double>(*operand<int64_t>(operands, 0));
  double &weight = *operand<double>(operands, 4);
  if (*operand<int64_t>(operands, 1) == INT64_MAX)
    weight += *operand<double>(operands, 2) * gradient;
  *operand<double>(operands, 5) = weight * *operand<double>(operands, 3);
  *operand<double>(operands, 6) = gradient;
}

KERNEL countBlocks(void *const *operands, int64_t first, int64_t end) {
  for (int64_t block = first; block < end; ++block)
    ++operand<int64_t>(operands, 0)[block];
}

KERNEL storeSeven(void *const *operands, int64_t, int64_t) {
  *operand<int64_t>(operands, 0) = 7;
}

KERNEL copyWord(void *const *operands, int64_t, int64_t) {
  *operand<int64_t>(operands, 1) = *operand<int64_t>(operands, 0);
}

// Pipeline.cpp has the next three for a GPU as well.

KERNEL add(void *const *operands, int64_t, int64_t) {
  *operand<double>(operands, 2) =
      *operand<double>(operands, 0) + *operand<double>(operands, 1);
}

/// Operands: the votes, a weight.
KERNEL learn(void *const *operands, int64_t, int64_t) {
  double sum = *operand<double>(operands, 0);
  if (!std::isnan(sum))
    *operand<double>(operands, 1) = std::fmod(sum, 1000);
}

KERNEL linger(void *const *operands, int64_t, int64_t) {
  std::this_thread::sleep_for(
      std::chrono::duration<double>(*operand<double>(operands, 0)));
}
