#include "Pipeline.h"

#include <algorithm>
#include <cuda_runtime_api.h>
#include <numeric>
#include <nvrtc.h>

namespace quipc::test {
namespace {

using fb::DType, fb::Region, fb::Role, fb::SegmentKind;

constexpr std::array segmentKinds{SegmentKind::State, SegmentKind::Derived,
                                  SegmentKind::Inputs, SegmentKind::Status,
                                  SegmentKind::Arena};
constexpr size_t numberCount = std::tuple_size_v<Pipeline::Numbers>;

constexpr const char *gpuKernels = R"(
extern "C" __global__ void add(double *a, double *b, double *sum) {
  *sum = *a + *b;
}
extern "C" __global__ void learn(double *votes, double *weight) {
  if (!isnan(*votes))
    *weight = fmod(*votes, 1000.0);
}
extern "C" __global__ void linger(double *seconds) {
  for (double slept = 0; slept < *seconds; slept += 1e-4)
    __nanosleep(100000);
})";

std::string compileGpuKernels() {
  nvrtcProgram program = nullptr;
  const char *option = "--gpu-architecture=compute_80";
  size_t bytes = 0;
  nvrtcCreateProgram(&program, gpuKernels, nullptr, 0, nullptr, nullptr);
  EXPECT_EQ(nvrtcCompileProgram(program, 1, &option), NVRTC_SUCCESS);
  nvrtcGetPTXSize(program, &bytes);
  std::string ptx(bytes, '\0');
  nvrtcGetPTX(program, ptx.data());
  nvrtcDestroyProgram(&program);
  return ptx;
}

void addTensors(fb::ArtifactT &artifact) {
  uint32_t last = artifact.devices - 1;
  auto add = [&](Role role, const char *name, const Shape &shape,
                 uint32_t stage, SegmentKind kind, uint64_t offset = 0) {
    addTensor(artifact, role, name, DType::F64, shape,
              Pipeline::segment(stage, kind), offset);
  };
  for (uint32_t stage = 0; stage <= last; ++stage)
    add(Role::Parameter, "weight", {}, stage, SegmentKind::State);
  add(Role::Input, "numbers", {numberCount}, 0, SegmentKind::Inputs, 8);
  for (uint32_t stage : {0, 1})
    add(Role::Input, "delay", {}, stage, SegmentKind::Inputs);
  add(Role::Loss, "", {}, last, SegmentKind::Status);
  add(Role::Metric, "last", {}, 0, SegmentKind::Status, 8);
}

template <typename Message>
Message message(uint32_t channel, Region data) {
  Message made;
  made.channel = channel;
  made.data = std::make_unique<Region>(data);
  return made;
}

void addCommands(fb::ArtifactT &artifact, fb::ProgramT &part) {
  uint32_t stage = part.device, last = artifact.devices - 1;
  auto word = [&](SegmentKind kind, size_t index = 0) {
    return Region(Pipeline::segment(stage, kind), 8 * index, 8);
  };
  Region weight = word(SegmentKind::State), zero = word(SegmentKind::Derived);
  Region value = word(SegmentKind::Arena), total = word(SegmentKind::Arena, 1);
  auto add = [&](Region lhs, Region rhs, Region sum) {
    addLaunch(artifact, part, "add", {lhs, rhs, sum});
  };
  auto held = [](Region region) { return std::make_unique<Region>(region); };

  if (stage == 1)
    addLaunch(artifact, part, "linger", {word(SegmentKind::Inputs)});
  add(zero, zero, total);
  for (size_t index = 0; index < numberCount; ++index) {
    if (stage > 0)
      addCommand(part, message<fb::ReceiveT>(stage - 1, value));
    add(stage > 0 ? value : word(SegmentKind::Inputs, index + 1), weight,
        value);
    if (stage < last)
      addCommand(part, message<fb::SendT>(stage, value));
    else
      add(total, value, total);
  }
  if (stage == 0)
    add(value, zero, word(SegmentKind::Status, 1));
  if (stage == last && artifact.ranks > 1) {
    fb::AllReduceT reduce;
    reduce.data = Array{DType::F64, {}, {}, 0, nullptr, 0}.view();
    reduce.data->region = held(total);
    addCommand(part, std::move(reduce));
  }
  if (stage == last)
    add(total, zero, word(SegmentKind::Status));
  if (part.name == "step") {
    fb::AgreeT agree;
    agree.votes = held(total);
    addCommand(part, std::move(agree));
    addLaunch(artifact, part, "learn", {total, weight});
  }
}

} // namespace

int countGpus() {
  int count = 0;
  cudaGetDeviceCount(&count);
  return count;
}

Pipeline::Pipeline(fb::Target target, uint32_t stages, uint32_t ranks) {
  artifact.version = fb::FormatVersion::Current;
  artifact.plan = "{}";
  artifact.target = target;
  artifact.devices = stages;
  artifact.ranks = ranks;
  for (uint32_t stage = 0; stage < stages; ++stage) {
    for (SegmentKind kind : segmentKinds)
      artifact.segments[addSegment(artifact, kind, 256)]->device = stage;
    if (stage > 0)
      artifact.channels.push_back(std::make_unique<fb::ChannelT>(
          fb::ChannelT{{}, stage - 1, stage, 8, 2}));
    for (const char *name : {"step", "evaluate"}) {
      fb::ProgramT &program = addProgram(artifact, name);
      program.device = stage;
      addCommands(artifact, program);
    }
    devices.push_back(target == fb::Target::Cuda ? stage % countGpus() : 0);
  }
  addTensors(artifact);
  options.devices = devices.data();
  options.device_count = stages;

  if (target == fb::Target::Cuda) {
    static const std::string ptx = compileGpuKernels();
    artifact.code_objects[0]->ptx = ptx;
    for (const auto &kernel : artifact.kernels)
      kernel->threads = 1;
  }
}

uint32_t Pipeline::segment(uint32_t stage, SegmentKind kind) {
  return stage * segmentKinds.size() +
         (std::ranges::find(segmentKinds, kind) - segmentKinds.begin());
}

fb::ProgramT &Pipeline::part(const std::string &name, uint32_t stage) const {
  return **std::ranges::find_if(artifact.programs, [&](const auto &program) {
    return program->name == name && program->device == stage;
  });
}

double Pipeline::lossOf(const Batch &batch, double weight) const {
  return std::accumulate(batch.numbers.begin(), batch.numbers.end(),
                         weight * artifact.devices * numberCount);
}

std::vector<double> Pipeline::weights(const Trainer &trainer) const {
  std::vector<double> values(artifact.devices);
  for (size_t stage = 0; stage < values.size(); ++stage)
    succeed(quipc_trainer_read(trainer.get(), stage, 0, &values[stage], 8));
  return values;
}

} // namespace quipc::test
