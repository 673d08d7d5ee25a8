// A hand-built step of several stages, for either target.

#ifndef QUIPC_TEST_RUNTIME_PIPELINE_H
#define QUIPC_TEST_RUNTIME_PIPELINE_H

#include "Fixture.h"

#include <array>

namespace quipc::test {

/// Each number of a batch passes through all stages, and each adds its replica
/// of one weight. The loss is the sum of what arrives, over all ranks, and a
/// step makes it the weight, modulo 1000. A batch can hold up stage 1.
struct Pipeline {
  /// No multiple of a channel's slots.
  using Numbers = std::array<double, 5>;

  struct Batch {
    Numbers numbers;
    double delay = 0;

    std::vector<quipc_input> inputs() const {
      return {{numbers.data(), sizeof numbers, 0, nullptr},
              {&delay, sizeof delay, 0, nullptr}};
    }
  };

  /// At least two stages. The stages take turns on the GPUs that there are.
  Pipeline(fb::Target target, uint32_t stages, uint32_t ranks = 1);
  Pipeline(const Pipeline &) = delete;
  Pipeline &operator=(const Pipeline &) = delete;

  /// A stage's segment.
  static uint32_t segment(uint32_t stage, fb::SegmentKind kind);
  fb::ProgramT &part(const std::string &name, uint32_t stage) const;

  /// The loss on one rank.
  double lossOf(const Batch &batch, double weight) const;
  /// The weight's replicas.
  std::vector<double> weights(const Trainer &trainer) const;

  fb::ArtifactT artifact;
  std::vector<int> devices;
  quipc_options options = lending(nullptr);
};

/// 0 without a driver.
int countGpus();

} // namespace quipc::test

#endif // QUIPC_TEST_RUNTIME_PIPELINE_H
