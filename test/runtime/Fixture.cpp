#include "Fixture.h"

#include "quipc/Format/Verifier.h"

#include <bit>
#include <fstream>
#include <iterator>
#include <numeric>
#include <stdexcept>

namespace quipc::test {

testing::AssertionResult failed(quipc_status actual, quipc_status expected,
                                const std::string &text) {
  std::string message = quipc_last_error();
  if (actual == expected && message.find(text) != std::string::npos)
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "status " << actual << ", last error: " << message;
}

fb::ArtifactT emptyArtifact() {
  fb::ArtifactT artifact;
  artifact.version = fb::FormatVersion::Current;
  artifact.plan = "{}";
  addProgram(artifact, "refresh");
  addProgram(artifact, "step");
  return artifact;
}

uint32_t addSegment(fb::ArtifactT &artifact, fb::SegmentKind kind,
                    uint64_t bytes) {
  artifact.segments.push_back(
      std::make_unique<fb::SegmentT>(fb::SegmentT{{}, kind, bytes}));
  return artifact.segments.size() - 1;
}

void addTensor(fb::ArtifactT &artifact, fb::Role role, const std::string &name,
               fb::DType dtype, const Shape &shape, uint32_t segment,
               uint64_t offset) {
  artifact.tensors.push_back(std::make_unique<fb::TensorT>(
      fb::TensorT{{}, role, name, dtype, shape, segment, offset}));
}

fb::ProgramT &addProgram(fb::ArtifactT &artifact, const std::string &name) {
  artifact.programs.push_back(std::make_unique<fb::ProgramT>());
  artifact.programs.back()->name = name;
  return *artifact.programs.back();
}

void addLaunch(fb::ArtifactT &artifact, fb::ProgramT &program,
               const std::string &symbol,
               const std::vector<fb::Region> &operands, uint32_t blocks) {
  if (artifact.code_objects.empty()) {
    std::ifstream file(QUIPC_TEST_KERNELS, std::ios::binary);
    artifact.code_objects.push_back(std::make_unique<fb::CodeObjectT>());
    artifact.code_objects[0]->binary.assign(std::istreambuf_iterator(file), {});
  }
  auto kernel = static_cast<uint32_t>(artifact.kernels.size());
  fb::KernelT &added =
      *artifact.kernels.emplace_back(std::make_unique<fb::KernelT>());
  added.symbol = symbol;
  added.blocks = blocks;
  added.threads = 1024;
  fb::LaunchT launch;
  launch.kernel = kernel;
  launch.operands = operands;
  addCommand(program, std::move(launch));
}

std::vector<uint8_t> serialize(const fb::ArtifactT &artifact) {
  std::string file = fb::packArtifact(artifact);
  return {file.begin(), file.end()};
}

void succeed(quipc_status status) {
  if (status != QUIPC_OK)
    throw std::runtime_error(quipc_last_error());
}

Artifact load(const fb::ArtifactT &artifact) {
  std::vector<uint8_t> bytes = serialize(artifact);
  quipc_artifact *loaded = nullptr;
  succeed(quipc_artifact_load(bytes.data(), bytes.size(), &loaded));
  return {loaded, quipc_artifact_destroy};
}

quipc_options lending(void *const *lent) {
  quipc_options options{};
  options.size = sizeof options;
  options.lent = lent;
  return options;
}

Trainer createTrainer(const fb::ArtifactT &artifact,
                      const quipc_options &options) {
  quipc_trainer *created = nullptr;
  succeed(quipc_trainer_create(load(artifact).get(), &options, &created));
  Trainer trainer(created, quipc_trainer_destroy);
  succeed(quipc_trainer_refresh(created, nullptr));
  return trainer;
}

Result run(const Trainer &trainer, const std::vector<quipc_input> &inputs,
           const char *program) {
  quipc_result *result = nullptr;
  succeed(quipc_trainer_run(trainer.get(), program, inputs.data(),
                            inputs.size(), nullptr, &result));
  return {result, quipc_result_destroy};
}

quipc_status tryStep(const Trainer &trainer,
                     const std::vector<quipc_input> &inputs,
                     const char *program) {
  quipc_result *result = nullptr;
  quipc_metrics metrics{};
  quipc_status status = quipc_trainer_run(trainer.get(), program, inputs.data(),
                                          inputs.size(), nullptr, &result);
  if (status == QUIPC_OK)
    status = quipc_result_wait(result, &metrics);
  quipc_result_destroy(result);
  return status;
}

quipc_metrics wait(const Result &result) {
  quipc_metrics metrics{};
  succeed(quipc_result_wait(result.get(), &metrics));
  return metrics;
}

namespace {

template <typename Element>
Element &elementAt(const Array &array, const Shape &index) {
  return reinterpret_cast<Element *>(array.data)[std::inner_product(
      index.begin(), index.end(), array.strides.begin(), int64_t{0})];
}

} // namespace

double Array::get(const Shape &index) const {
  switch (dtype) {
  case fb::DType::F16:
    return static_cast<double>(elementAt<_Float16>(*this, index));
  case fb::DType::BF16:
    return std::bit_cast<float>(uint32_t{elementAt<uint16_t>(*this, index)}
                                << 16);
  case fb::DType::F32:
    return elementAt<float>(*this, index);
  default:
    return elementAt<double>(*this, index);
  }
}

void Array::set(const Shape &index, double value) const {
  switch (dtype) {
  case fb::DType::F16:
    elementAt<_Float16>(*this, index) = static_cast<_Float16>(value);
    break;
  case fb::DType::BF16:
    elementAt<uint16_t>(*this, index) =
        std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
    break;
  case fb::DType::F32:
    elementAt<float>(*this, index) = static_cast<float>(value);
    break;
  default:
    elementAt<double>(*this, index) = value;
  }
}

std::unique_ptr<fb::ViewT> Array::view() const {
  auto view = std::make_unique<fb::ViewT>();
  view->region = std::make_unique<fb::Region>(segment, 0, bytes);
  view->dtype = dtype;
  view->shape = shape;
  view->strides = strides;
  return view;
}

fb::ConvolutionT plainConvolution(std::unique_ptr<fb::ViewT> input,
                                  std::unique_ptr<fb::ViewT> filter,
                                  std::unique_ptr<fb::ViewT> output) {
  fb::ConvolutionT convolution;
  convolution.workspace =
      std::make_unique<fb::Region>(input->region->segment(), 0, 0);
  convolution.input = std::move(input);
  convolution.filter = std::move(filter);
  convolution.output = std::move(output);
  convolution.stride = convolution.dilation = {1, 1};
  convolution.padding = {0, 0};
  convolution.groups = 1;
  return convolution;
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must repeat.
LibraryCalls::LibraryCalls(uint32_t gpuArch) {
  artifact.target = gpuArch ? fb::Target::Cuda : fb::Target::Cpu;
  artifact.gpu_arch = gpuArch;
  addSegment(artifact, fb::SegmentKind::Arena, 0);
}

std::unique_ptr<fb::Region> LibraryCalls::noWorkspace() {
  return std::make_unique<fb::Region>(0, 0, 0);
}

Array LibraryCalls::output(fb::DType dtype, const Shape &shape, Shape strides) {
  if (strides.empty()) {
    strides.resize(shape.size());
    std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(),
                        int64_t{1}, std::multiplies());
  }
  int64_t span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    span += (shape[axis] - 1) * strides[axis];
  size_t bytes = span * fb::elementBytes(dtype);
  uint32_t segment = addSegment(artifact, fb::SegmentKind::Module, bytes);
  addTensor(artifact, fb::Role::Buffer, std::to_string(segment), dtype, {span},
            segment);
  std::byte *data = buffers.emplace_back(bytes, std::byte{0xFF}).data();
  return {dtype, shape, strides, segment, data, bytes};
}

Array LibraryCalls::input(fb::DType dtype, const Shape &shape, Shape strides) {
  Array array = output(dtype, shape, std::move(strides));
  Array flat = array;
  flat.strides = {1};
  std::uniform_int_distribution<int> steps(-64, 64);
  for (int64_t index = 0; index < artifact.tensors.back()->shape[0]; ++index)
    flat.set({index}, steps(random) / 64.0);
  return array;
}

void LibraryCalls::runStepOnGpu() {
  Trainer trainer = createTrainer(artifact);
  auto copyAll = [&](auto copy) {
    for (size_t index = 0; index < buffers.size(); ++index)
      succeed(copy(trainer.get(), index, 0, buffers[index].data(),
                   buffers[index].size()));
  };
  copyAll(quipc_trainer_write);
  succeed(quipc_trainer_refresh(trainer.get(), nullptr));
  wait(run(trainer));
  copyAll(quipc_trainer_read);
}

void LibraryCalls::runStep() {
  if (artifact.target == fb::Target::Cuda)
    return runStepOnGpu();
  std::vector<void *> lent;
  lent.reserve(buffers.size());
  for (std::vector<std::byte> &buffer : buffers)
    lent.push_back(buffer.data());
  wait(run(createTrainer(artifact, lending(lent.data()))));
}

} // namespace quipc::test
