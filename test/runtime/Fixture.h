// Builds small artifacts by hand, and drives them through the C API.

#ifndef QUIPC_TEST_RUNTIME_FIXTURE_H
#define QUIPC_TEST_RUNTIME_FIXTURE_H

#include "quipc/Format/Layout.h"
#include "quipc/Runtime/quipc.h"

#include <gtest/gtest.h>
#include <memory>
#include <random>
#include <string>
#include <vector>

namespace quipc::test {

using Shape = std::vector<int64_t>;
using Artifact =
    std::unique_ptr<quipc_artifact, decltype(&quipc_artifact_destroy)>;
using Trainer =
    std::unique_ptr<quipc_trainer, decltype(&quipc_trainer_destroy)>;
using Result = std::unique_ptr<quipc_result, decltype(&quipc_result_destroy)>;

/// Whether a call failed in this way, with this text in its message.
testing::AssertionResult failed(quipc_status actual, quipc_status expected,
                                const std::string &text);

/// A CPU artifact whose "refresh" and "step" are empty.
fb::ArtifactT emptyArtifact();
uint32_t addSegment(fb::ArtifactT &artifact, fb::SegmentKind kind,
                    uint64_t bytes);
void addTensor(fb::ArtifactT &artifact, fb::Role role, const std::string &name,
               fb::DType dtype, const Shape &shape, uint32_t segment,
               uint64_t offset = 0);
fb::ProgramT &addProgram(fb::ArtifactT &artifact, const std::string &name);

/// Appends a command that waits for the previous one.
template <typename Operation>
void addCommand(fb::ProgramT &program, Operation operation) {
  auto command = std::make_unique<fb::CommandT>();
  command->operation.Set(std::move(operation));
  if (!program.commands.empty())
    command->after = {static_cast<uint32_t>(program.commands.size() - 1)};
  program.commands.push_back(std::move(command));
}

/// Appends a launch of a kernel of Kernels.cpp.
void addLaunch(fb::ArtifactT &artifact, fb::ProgramT &program,
               const std::string &symbol,
               const std::vector<fb::Region> &operands, uint32_t blocks = 1);

std::vector<uint8_t> serialize(const fb::ArtifactT &artifact);

quipc_options lending(void *const *lent);

// These throw when a call fails.
void succeed(quipc_status status);
Artifact load(const fb::ArtifactT &artifact);
Trainer createTrainer(const fb::ArtifactT &artifact,
                      const quipc_options &options = lending(nullptr));
Result run(const Trainer &trainer, const std::vector<quipc_input> &inputs = {},
           const char *program = "step");
quipc_metrics wait(const Result &result);

/// Runs and waits, and returns the first failure.
quipc_status tryStep(const Trainer &trainer,
                     const std::vector<quipc_input> &inputs,
                     const char *program = "step");

template <typename Element>
Element *tensorData(const Trainer &trainer, size_t tensor) {
  void *data = nullptr;
  succeed(quipc_trainer_tensor_data(trainer.get(), tensor, &data));
  return static_cast<Element *>(data);
}

/// A strided floating-point array whose memory is lent to a trainer.
struct Array {
  fb::DType dtype;
  Shape shape, strides;
  uint32_t segment;
  std::byte *data;
  size_t bytes;

  double get(const Shape &index) const;
  void set(const Shape &index, double value) const;
  std::unique_ptr<fb::ViewT> view() const;
};

/// Of one group, with strides and dilations of 1, and no padding or workspace.
fb::ConvolutionT plainConvolution(std::unique_ptr<fb::ViewT> input,
                                  std::unique_ptr<fb::ViewT> filter,
                                  std::unique_ptr<fb::ViewT> output);

/// An artifact of library calls, with the arrays that they work on.
class LibraryCalls {
public:
  /// For a GPU of that compute capability, or for the CPU.
  explicit LibraryCalls(uint32_t gpuArch = 0);

  /// Filled with NaN; dense unless there are strides.
  Array output(fb::DType dtype, const Shape &shape, Shape strides = {});
  /// Filled with multiples of 1/64 in [-1, 1], which every type holds exactly.
  Array input(fb::DType dtype, const Shape &shape, Shape strides = {});

  fb::ProgramT &step() const { return *artifact.programs[1]; }
  void runStep();

  static std::unique_ptr<fb::Region> noWorkspace();

  fb::ArtifactT artifact = emptyArtifact();

private:
  void runStepOnGpu();

  std::vector<std::vector<std::byte>> buffers;
  std::mt19937 random;
};

} // namespace quipc::test

#endif // QUIPC_TEST_RUNTIME_FIXTURE_H
