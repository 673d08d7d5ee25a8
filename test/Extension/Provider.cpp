//===- Provider.cpp - The op's kernels ------------------------------------===//

#include "Example.h"
#include "quipc/Providers/Providers.h"
#include "quipc/Providers/Tensors.h"

using namespace mlir;
using namespace quipc;

/// A block for each centre, and then for each point.
static constexpr const char *kBodies = R"(
static void measure(const float *centres, float *lengths, long centre) {{
  lengths[centre] = 0;
  for (int k = 0; k < {0}; ++k)
    lengths[centre] += centres[centre * {3} + k] * centres[centre * {3} + k];
}
static void compare(const float *points, const float *centres, const float *lengths, float *result, long point) {{
  for (int centre = 0; centre < {1}; ++centre) {{
    float sum = lengths[centre];
    for (int k = 0; k < {0}; ++k)
      sum += points[point * {2} + k] * (points[point * {2} + k] - 2 * centres[centre * {3} + k]);
    result[point * {1} + centre] = sum;
  }
}
)";
static constexpr const char *kCpuEntries = R"(
extern "C" void measure_centres(float *const *p, long first, long end) {
  while (first < end) measure(p[0], p[1], first++);
}
extern "C" void distances(float *const *p, long first, long end) {
  while (first < end) compare(p[0], p[1], p[2], p[3], first++);
}
)";
static constexpr const char *kCudaEntries = R"(
extern "C" __global__ void measure_centres(const float *centres, float *lengths) {
  measure(centres, lengths, blockIdx.x);
}
extern "C" __global__ void distances(const float *points, const float *centres, const float *lengths, float *result) {
  compare(points, centres, lengths, result, blockIdx.x);
}
)";

namespace {
struct DistanceProvider : Provider {
  static constexpr StringLiteral kName = "example";
  using Provider::Provider;

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    if (!isa<example::DistanceOp>(*call.getOp()))
      return std::vector<Offer>();
    Tensor points = call.getInputs()[0], centres = call.getInputs()[1];
    Value lengths = call.getWorkspace(), result = call.getOutputs()[0];
    std::string source =
        llvm::formatv(kBodies, points.layout.shape[1], centres.layout.shape[0],
                      points.layout.strides[0], centres.layout.strides[0]);
    source +=
        target.getBackend() == quip::Backend::Cpu ? kCpuEntries : kCudaEntries;
    Offer offer;
    offer.launches.push_back(
        {.kernel = {"measure_centres", source, centres.layout.shape[0], 1},
         .inputs = {centres.view},
         .outputs = {lengths},
         .isHelper = true});
    offer.launches.push_back(
        {.kernel = {"distances", source, points.layout.shape[0], 1},
         .inputs = {points.view, centres.view, lengths},
         .outputs = {result}});
    return std::vector{offer};
  }
};

/// It writes to what its call may only read.
struct RogueProvider : DistanceProvider {
  static constexpr StringLiteral kName = "rogue";
  using DistanceProvider::DistanceProvider;

  FailureOr<std::vector<Offer>> offer(Steps steps,
                                      SymbolTable &symbols) override {
    std::vector<Offer> offers = *DistanceProvider::offer(steps, symbols);
    for (Offer &offer : offers)
      offer.launches.front().outputs = offer.launches.front().inputs;
    return offers;
  }
};
} // namespace

void example::registerProvider(DialectRegistry &registry) {
  Providers::add<DistanceProvider>(registry);
  Providers::add<RogueProvider>(registry);
}
