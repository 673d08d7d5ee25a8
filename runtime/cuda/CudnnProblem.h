// What cuDNN is asked to do for a command, as plain data. It does not depend
// on a device or on addresses, so equal commands share a plan.

#ifndef QUIPC_RUNTIME_CUDA_CUDNNPROBLEM_H
#define QUIPC_RUNTIME_CUDA_CUDNNPROBLEM_H

#include "quipc/Format/Artifact_generated.h"

#include <compare>
#include <map>
#include <variant>

namespace quipc::runtime::cuda {

/// The values are cuDNN's tensor ids.
enum class Port : uint8_t {
  Query = 1,
  Key,
  Value,
  Bias,
  Seed,
  Offset,
  QueryLengths,
  KeyLengths,
  Output,
  Stats,
  GradOutput,
  GradQuery,
  GradKey,
  GradValue,
  Input,
  Filter,
};

/// In cuDNN's order of axes: [batch, heads, length, size] for attention, and
/// [batch, channels, height, width] for a convolution.
struct PortLayout {
  static constexpr int64_t fullAlignment = 16;

  std::vector<int64_t> shape, strides;
  int64_t alignment = fullAlignment;

  auto operator<=>(const PortLayout &) const = default;
};

/// The ports that are present choose the pass and its other options.
struct AttentionOptions {
  bool causal;
  float scale, dropout;

  auto operator<=>(const AttentionOptions &) const = default;
};

struct ConvolutionOptions {
  fb::Computed computed;
  std::vector<int64_t> stride, padding, dilation;

  auto operator<=>(const ConvolutionOptions &) const = default;
};

struct CudnnProblem {
  std::variant<AttentionOptions, ConvolutionOptions> options;
  fb::DType dtype;
  bool deterministic;
  /// The workspace that the artifact reserves.
  uint64_t reservedBytes;
  std::map<Port, PortLayout> ports{};

  auto operator<=>(const CudnnProblem &) const = default;
};

/// One command's problem, and what its ports hold.
struct CudnnCall {
  CudnnProblem problem;
  const fb::Region *workspace;
  std::map<Port, const fb::ViewT *> views{};
  std::map<Port, std::vector<int32_t>> constants{};
};

CudnnCall describeCall(const fb::AttentionT &attention, bool deterministic);
CudnnCall describeCall(const fb::ConvolutionT &convolution, bool deterministic);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_CUDNNPROBLEM_H
