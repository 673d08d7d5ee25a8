#include "Model.h"
#include "Pipeline.h"

namespace quipc::test {
namespace {

using fb::DType;

quipc_status tryLoad(const std::vector<uint8_t> &bytes) {
  quipc_artifact *artifact = nullptr;
  quipc_status status =
      quipc_artifact_load(bytes.data(), bytes.size(), &artifact);
  EXPECT_EQ(artifact != nullptr, status == QUIPC_OK);
  quipc_artifact_destroy(artifact);
  return status;
}

/// A sound artifact, and names for the parts that the tests damage.
struct Subject {
  Subject() {
    fb::ProgramT &calls = addProgram(artifact, "evaluate");
    fb::MatmulT product;
    product.lhs = view({1, 2, 3}, {6, 3, 1});
    product.rhs = view({1, 3, 4}, {12, 1, 3});
    product.addend = view({1, 2, 4}, {0, 0, 1});
    product.result = view({1, 2, 4}, {8, 4, 1});
    product.workspace = region(Arena, 256, 256);
    addCommand(calls, std::move(product));
    fb::AttentionT forward;
    forward.query = view({1, 2, 4, 2}, {16, 8, 2, 1});
    forward.key = view({1, 3, 2, 2}, {12, 4, 2, 1});
    forward.value = view({1, 3, 2, 2}, {12, 4, 2, 1});
    forward.bias = view({1, 1, 2, 3}, {6, 6, 3, 1});
    forward.output = view({1, 2, 4, 2}, {16, 8, 2, 1});
    forward.stats = view({1, 4, 2}, {8, 2, 1});
    forward.workspace = region(Arena, 0, 0);
    addCommand(calls, std::move(forward));
    matmul = calls.commands[0]->operation.AsMatmul();
    attention = calls.commands[1]->operation.AsAttention();
    calls.temporaries.push_back(std::make_unique<fb::TemporaryT>(
        fb::TemporaryT{{}, 256, 256, 0, 1, "head", DType::F32, {64}}));
    temporary = calls.temporaries[0].get();
  }

  static std::unique_ptr<fb::Region> region(uint32_t segment, uint64_t offset,
                                            uint64_t bytes) {
    return std::make_unique<fb::Region>(segment, offset, bytes);
  }

  static std::unique_ptr<fb::ViewT> view(const Shape &shape,
                                         const Shape &strides) {
    return Array{DType::F32, shape, strides, Arena, nullptr, 256}.view();
  }

  fb::ArtifactT artifact = modelArtifact();
  fb::TensorT *weight = artifact.tensors[Weight].get();
  fb::CommandT *command = artifact.programs[1]->commands[1].get();
  fb::LaunchT *launch = command->operation.AsLaunch();
  fb::MatmulT *matmul;
  fb::AttentionT *attention;
  fb::TemporaryT *temporary;
};

/// Two ranks of two stages.
struct Stages : Pipeline {
  Stages() : Pipeline(fb::Target::Cpu, 2, 2) {
    auto view = Subject::view;
    addCommand(part("evaluate", 0),
               plainConvolution(view({1, 3, 3, 2}, {18, 6, 2, 1}),
                                view({2, 2, 2, 1}, {4, 2, 1, 1}),
                                view({1, 2, 2, 2}, {8, 4, 2, 1})));
    convolution =
        part("evaluate", 0).commands.back()->operation.AsConvolution();
    convolution->groups = 2;
  }

  fb::CommandT &find(uint32_t stage, fb::Operation kind) const {
    return **std::ranges::find(
        part("step", stage).commands, kind,
        [](const auto &command) { return command->operation.type; });
  }

  fb::ChannelT *channel = artifact.channels[0].get();
  fb::SendT *send = find(0, fb::Operation::Send).operation.AsSend();
  fb::AllReduceT *reduce =
      find(1, fb::Operation::AllReduce).operation.AsAllReduce();
  fb::AgreeT *agree = find(0, fb::Operation::Agree).operation.AsAgree();
  fb::ConvolutionT *convolution;
};

template <typename Kind>
void expectRefused(const char *text, void (*damage)(Kind &)) {
  Kind subject;
  ASSERT_EQ(tryLoad(serialize(subject.artifact)), QUIPC_OK)
      << quipc_last_error();
  damage(subject);
  EXPECT_TRUE(failed(tryLoad(serialize(subject.artifact)),
                     QUIPC_INVALID_ARTIFACT, text))
      << "expected: " << text;
}

#define EXPECT_REFUSED(text, ...)                                              \
  expectRefused<Subject>(text, [](Subject &it) { __VA_ARGS__; })
#define EXPECT_STAGES_REFUSED(text, ...)                                       \
  expectRefused<Stages>(text, [](Stages &it) { __VA_ARGS__; })

TEST(Verifier, RefusesOtherFiles) {
  EXPECT_TRUE(failed(tryLoad({}), QUIPC_INVALID_ARTIFACT, "not a .quip file"));
  EXPECT_TRUE(failed(tryLoad(std::vector<uint8_t>(100, 'x')),
                     QUIPC_INVALID_ARTIFACT, "not a .quip file"));
}

TEST(Verifier, RefusesTruncatedFiles) {
  std::vector<uint8_t> bytes = serialize(Subject().artifact);
  // The last few bytes are padding.
  for (size_t size = 8; size + 8 < bytes.size(); size += 7)
    ASSERT_TRUE(failed(tryLoad({bytes.data(), bytes.data() + size}),
                       QUIPC_INVALID_ARTIFACT, "truncated or damaged"));
}

TEST(Verifier, ChecksTheHeaderAndSegments) {
  EXPECT_REFUSED("version is 3, and this runtime reads up to version 2",
                 it.artifact.version = fb::FormatVersion{3});
  EXPECT_REFUSED("unknown target", it.artifact.target = fb::Target{9});
  EXPECT_REFUSED("unknown kind",
                 addSegment(it.artifact, fb::SegmentKind{9}, 0));
  EXPECT_REFUSED("already a segment of kind State",
                 addSegment(it.artifact, fb::SegmentKind::State, 0));
  EXPECT_REFUSED("exactly one tensor",
                 addSegment(it.artifact, fb::SegmentKind::Module, 0));
  EXPECT_REFUSED("or an arena can lie on the host",
                 it.artifact.segments[Status]->space = fb::Space::Host);
  EXPECT_REFUSED("overflows", it.artifact.segments[0]->bytes = UINT64_MAX);
}

TEST(Verifier, ChecksTensors) {
  EXPECT_REFUSED("unknown role", it.weight->role = fb::Role{99});
  EXPECT_REFUSED("unknown element type", it.weight->dtype = DType{99});
  EXPECT_REFUSED("Parameter tensor 'weight': 16 bytes at offset 0 lie outside",
                 it.weight->shape = {2});
  EXPECT_REFUSED("outside", it.weight->offset = UINT64_MAX - 7);
  EXPECT_REFUSED("overflows", it.weight->shape = {1L << 32, 1L << 32});
  EXPECT_REFUSED("negative", it.weight->shape = {-1, -1});
  EXPECT_REFUSED("segment 9 does not exist", it.weight->segment = 9);
  EXPECT_REFUSED("kind Arena", it.weight->segment = Arena);
  EXPECT_REFUSED("misaligned", it.artifact.tensors[Loss]->offset = 4);
  EXPECT_REFUSED("must start", it.artifact.tensors[Factor]->offset = 8);
  EXPECT_REFUSED("one F64", it.artifact.tensors[Loss]->dtype = DType::F32);
  EXPECT_REFUSED("twice", it.artifact.tensors[Norm]->role = fb::Role::Loss);
  EXPECT_REFUSED("[groups, 2]", it.artifact.tensors[Rates]->shape = {2});
  EXPECT_REFUSED("a name appears twice",
                 it.artifact.hyperparameter_names[1] = "lr");
  EXPECT_REFUSED("unknown role", it.weight->role = fb::Role::V1StepCount);
  EXPECT_REFUSED("initial values", it.artifact.hyperparameters.push_back(0));
  EXPECT_REFUSED("not an IndexFault", it.artifact.index_checks[0]->tensor = 99);
  EXPECT_REFUSED("not an Input", it.artifact.index_checks[0]->input = -2);
}

TEST(Verifier, ChecksKernelsAndCommands) {
  EXPECT_REFUSED("code object 1", it.artifact.kernels[0]->code_object = 1);
  EXPECT_REFUSED("only version 1", it.artifact.kernels[0]->v1_epilogue =
                                       std::make_unique<fb::V1EpilogueT>(
                                           fb::V1EpilogueT{{}, "joined"}));
  EXPECT_REFUSED("1 blocks do not form clusters of 2",
                 it.artifact.kernels[0]->resident_cluster = 2);
  EXPECT_REFUSED("not every card has",
                 it.artifact.kernels[0]->shared_bytes = 100 << 10);
  EXPECT_REFUSED("more inputs than operands", it.launch->inputs = 8);
  EXPECT_REFUSED("is empty", it.artifact.code_objects[0]->binary.clear());
  EXPECT_REFUSED("2048 threads", it.artifact.target = fb::Target::Cuda,
                 it.artifact.kernels[0]->threads = 2048);
  EXPECT_REFUSED("twice", addProgram(it.artifact, "step"));
  EXPECT_REFUSED("command 1 of 'step' (head): waits for command 1",
                 it.command->label = "head", it.command->after = {1});
  EXPECT_REFUSED("unknown operation", it.command->operation.Reset());
  EXPECT_REFUSED("kernel 2 does not exist", it.launch->kernel = 2);
  EXPECT_REFUSED("outside", it.launch->operands[0] = {Arena, 8, UINT64_MAX});
  // The segment is longer than its tensor, but lent memory is not.
  EXPECT_REFUSED("which has 8", it.launch->operands[0] = {Module, 0, 16});
}

/// Makes the command a choice of itself alone, and gives that step.
fb::CommandT &wrapInChoice(fb::CommandT &command, bool timed = false) {
  fb::ChoiceT choice;
  choice.timed = timed;
  fb::CommandT &step = *choice.alternatives.emplace_back(new fb::AlternativeT)
                            ->steps.emplace_back(new fb::CommandT);
  std::swap(step.operation, command.operation);
  command.operation.Set(std::move(choice));
  return step;
}

TEST(Verifier, ChecksHostCopies) {
  auto load = [](fb::Space space, uint64_t offset, uint64_t bytes) {
    fb::ArtifactT artifact = modelArtifact();
    uint32_t other = Arena;
    if (space == fb::Space::Host) {
      other = addSegment(artifact, fb::SegmentKind::Arena, 256);
      artifact.segments[other]->space = space;
    }
    fb::HostCopyT copy;
    copy.source = std::make_unique<fb::Region>(Arena, 0, 128);
    copy.destination = std::make_unique<fb::Region>(other, offset, bytes);
    addCommand(*artifact.programs[1], std::move(copy));
    return tryLoad(serialize(artifact));
  };
  EXPECT_EQ(load(fb::Space::Host, 0, 128), QUIPC_OK) << quipc_last_error();
  EXPECT_TRUE(failed(load(fb::Space::Host, 0, 64), QUIPC_INVALID_ARTIFACT,
                     "differ in size"));
  EXPECT_TRUE(failed(load(fb::Space::Host, 192, 128), QUIPC_INVALID_ARTIFACT,
                     "outside"));
  EXPECT_TRUE(failed(load(fb::Space::Device, 0, 128), QUIPC_INVALID_ARTIFACT,
                     "between the device and the host"));
}

TEST(Verifier, ChecksChoices) {
  EXPECT_REFUSED("has no alternative",
                 it.command->operation.Set(fb::ChoiceT()));
  EXPECT_REFUSED(
      "an alternative is empty", wrapInChoice(*it.command),
      it.command->operation.AsChoice()->alternatives[0]->steps.clear());
  EXPECT_REFUSED("without edges", wrapInChoice(*it.command).after = {0});
  EXPECT_REFUSED("only launches and calls",
                 wrapInChoice(wrapInChoice(*it.command)));
  EXPECT_REFUSED("kernel 2 does not exist", wrapInChoice(*it.command),
                 it.launch->kernel = 2);
  EXPECT_REFUSED("cannot choose by timing", wrapInChoice(*it.command, true),
                 it.artifact.deterministic = true);
}

/// Sound ones, with a pointer to the fault and a tensor map of the ids.
fb::ArgumentsT &addArguments(Subject &subject) {
  subject.artifact.target = fb::Target::Cuda;
  subject.artifact.programs.pop_back();
  subject.launch->arguments = std::make_unique<fb::ArgumentsT>();
  fb::ArgumentsT &arguments = *subject.launch->arguments;
  arguments.bytes.resize(192);
  arguments.pointers = {{128, 1, 0}};
  arguments.passed = {6};
  fb::TensorMapT &map = *arguments.tensor_maps.emplace_back(new fb::TensorMapT);
  map.data = std::make_unique<fb::Pointer>(0, 0, 0);
  map.element_bytes = 2;
  map.extents = map.box = {8, 3};
  map.strides = {16};
  return arguments;
}

fb::TensorMapT &addMap(Subject &subject) {
  return *addArguments(subject).tensor_maps[0];
}

TEST(Verifier, ChecksArguments) {
  Subject sound;
  addArguments(sound);
  EXPECT_EQ(tryLoad(serialize(sound.artifact)), QUIPC_OK) << quipc_last_error();
  EXPECT_REFUSED("only a CUDA kernel", addArguments(it),
                 it.artifact.target = fb::Target::Cpu);
  EXPECT_REFUSED("cannot take 5000 bytes", addArguments(it).bytes.resize(5000));
  EXPECT_REFUSED("operand 7 does not exist", addArguments(it).passed = {7});
  EXPECT_REFUSED("operand 7 does not exist",
                 addArguments(it).pointers = {{128, 7, 0}});
  EXPECT_REFUSED("byte 188 lies outside",
                 addArguments(it).pointers = {{188, 1, 0}});
  EXPECT_REFUSED("beyond its operand",
                 addArguments(it).pointers = {{128, 1, 9}});
  EXPECT_REFUSED("byte 128 lies outside", *addMap(it).data = {128, 0, 0});
  EXPECT_REFUSED("beyond its operand", addMap(it).extents = {8, 4});
  EXPECT_REFUSED("overflows", addMap(it).extents = {8, INT64_MAX});
  EXPECT_REFUSED("1 to 5 dimensions", addMap(it).strides.clear());
  EXPECT_REFUSED("unknown element or swizzle", addMap(it).swizzle_bytes = 16);
  EXPECT_REFUSED("TMA cannot copy", addMap(it).strides = {8});
  EXPECT_REFUSED("TMA cannot copy", addMap(it).box = {8, 257});
  EXPECT_REFUSED("misaligned", addMap(it).extents = {8, 1},
                 *it.launch->arguments->tensor_maps[0]->data = {0, 0, 8});
}

TEST(Verifier, ChecksTemporaries) {
  EXPECT_REFUSED("from command 0 to command 2 of 2", it.temporary->last = 2);
  EXPECT_REFUSED("from command 2 to command 1", it.temporary->first = 2);
  EXPECT_REFUSED("outside the arena", it.temporary->offset = 257);
  EXPECT_REFUSED("outside the arena", it.temporary->bytes = UINT64_MAX);
  EXPECT_REFUSED("unknown element type", it.temporary->dtype = DType{99});
}

TEST(Verifier, ChecksProducts) {
  EXPECT_REFUSED("3 extents", it.matmul->lhs->strides = {1});
  EXPECT_REFUSED("empty", it.matmul->lhs->shape = {1, 2, 0});
  EXPECT_REFUSED("negative stride", it.matmul->lhs->strides[1] = -3);
  EXPECT_REFUSED("beyond its region", it.matmul->lhs->strides[1] = 62);
  EXPECT_REFUSED("overflows", it.matmul->lhs->strides[2] = INT64_MAX);
  EXPECT_REFUSED("misaligned",
                 it.matmul->lhs->region = it.region(Arena, 2, 64));
  EXPECT_REFUSED("cannot address", it.matmul->lhs->strides = {6, 2, 1});
  EXPECT_REFUSED("cannot address", it.matmul->rhs->strides = {0, 8, 2});
  EXPECT_REFUSED("floating-point", it.matmul->lhs->dtype = DType::I32);
  EXPECT_REFUSED("rhs is F32 [1, 2, 4] and must be F32 [1, 3, 4]",
                 it.matmul->rhs->shape = {1, 2, 4});
  EXPECT_REFUSED("result is F64", it.matmul->result->dtype = DType::F64);
  EXPECT_REFUSED("result must be dense", it.matmul->result->strides[1] = 5);
  EXPECT_REFUSED("dense or one row", it.matmul->addend->strides = {0, 1, 0});
  EXPECT_REFUSED("workspace must be aligned",
                 it.matmul->workspace = it.region(Arena, 16, 16));
}

/// Makes the product a sound one of 8 bits, with a scale for each row.
fb::MatmulT &inFp8(Subject &subject) {
  fb::MatmulT &matmul = *subject.matmul;
  matmul.lhs = Subject::view({1, 2, 16}, {32, 16, 1});
  matmul.rhs = Subject::view({1, 16, 16}, {256, 1, 16});
  matmul.lhs->dtype = matmul.rhs->dtype = DType::E4M3;
  matmul.addend = Subject::view({1, 2, 16}, {0, 0, 1});
  matmul.result = Subject::view({1, 2, 16}, {32, 16, 1});
  matmul.lhs_scales = Subject::view({2}, {1});
  matmul.rhs_scales = Subject::view({1}, {1});
  return matmul;
}

TEST(Verifier, ChecksProductsOfEightBits) {
  EXPECT_REFUSED("dense along their depth",
                 inFp8(it).rhs->strides = {256, 16, 1});
  EXPECT_REFUSED("rhs_scales is missing", inFp8(it).rhs_scales.reset());
  EXPECT_REFUSED("lhs_scales is F32 [3] and must be F32 [2]",
                 inFp8(it).lhs_scales->shape = {3});
  EXPECT_REFUSED("addend must be dense", inFp8(it).lhs_scales->shape = {1});
  EXPECT_REFUSED("must be BF16", inFp8(it).result->dtype = DType::F16);
  EXPECT_REFUSED("only E4M3 operands have scales",
                 it.matmul->lhs_scales = it.view({1}, {1}));
  EXPECT_REFUSED("cannot have 8-bit floats", it.weight->dtype = DType::E4M3);
}

TEST(Verifier, ChecksAttention) {
  EXPECT_REFUSED("no attention in F32", it.artifact.target = fb::Target::Cuda);
  EXPECT_REFUSED("3 key heads do not divide 4",
                 it.attention->key->shape[2] = 3);
  EXPECT_REFUSED("value is F32 [1, 2, 2, 2]",
                 it.attention->value->shape[1] = 2);
  EXPECT_REFUSED("last stride", it.attention->query->strides[3] = 2);
  EXPECT_REFUSED("stats is F16", it.attention->stats->dtype = DType::F16);
  EXPECT_REFUSED("bias is F32 [1, 2, 2, 3]", it.attention->bias->shape[1] = 2);
  EXPECT_REFUSED("scale", it.attention->scale = INFINITY);
  EXPECT_REFUSED("dropout must be", it.attention->dropout = 1);
  EXPECT_REFUSED("seed is missing", it.attention->dropout = 0.5F);
  EXPECT_REFUSED("grad_query is missing", it.attention->grad_output = it.view(
                                              {1, 2, 4, 2}, {16, 8, 2, 1}));
}

TEST(Verifier, ChecksDevicesAndReplicas) {
  EXPECT_STAGES_REFUSED("0 devices", it.artifact.devices = 0);
  EXPECT_STAGES_REFUSED("65 devices", it.artifact.devices = 65);
  EXPECT_STAGES_REFUSED("0 ranks", it.artifact.ranks = 0);
  EXPECT_STAGES_REFUSED("device 2 does not",
                        it.artifact.segments[0]->device = 2);
  EXPECT_STAGES_REFUSED("device 2 does not",
                        it.artifact.programs[0]->device = 2);
  EXPECT_STAGES_REFUSED("on every device", addProgram(it.artifact, "refresh"));
  EXPECT_STAGES_REFUSED("from its replica",
                        it.artifact.tensors[1]->shape = {2});
  EXPECT_STAGES_REFUSED("twice", it.artifact.tensors[1]->segment = State);
  EXPECT_STAGES_REFUSED("twice",
                        it.artifact.tensors.back()->role = fb::Role::Loss);
  EXPECT_STAGES_REFUSED("only an Input", it.artifact.tensors[0]->variant = "x");
  EXPECT_STAGES_REFUSED("F64 [2]",
                        it.artifact.tensors[0]->role = fb::Role::LossScale);
  EXPECT_STAGES_REFUSED("on another device",
                        it.send->data = Subject::region(9, 0, 8));
  EXPECT_STAGES_REFUSED("shared memory",
                        it.artifact.kernels[0]->shared_bytes = 1 << 20);
}

TEST(Verifier, ChecksLinks) {
  EXPECT_STAGES_REFUSED("both ends", it.channel->receiver = 0);
  EXPECT_STAGES_REFUSED("no slot", it.channel->slots = 0);
  EXPECT_STAGES_REFUSED("overflows", it.channel->bytes = 1L << 62);
  EXPECT_STAGES_REFUSED("do not fit", it.channel->bytes = 4);
  EXPECT_STAGES_REFUSED("leads from device 1",
                        std::swap(it.channel->sender, it.channel->receiver));
  EXPECT_STAGES_REFUSED("channel 1 does not", it.send->channel = 1);
  EXPECT_STAGES_REFUSED("differ in number or size",
                        it.send->data = Subject::region(Arena, 0, 4));
  EXPECT_STAGES_REFUSED("the link before it",
                        it.find(0, fb::Operation::Agree).after.clear());
  EXPECT_STAGES_REFUSED("follow an Agree",
                        addCommand(it.part("step", 0), *it.send));
  EXPECT_STAGES_REFUSED("1 to 8 F64",
                        it.agree->votes = Subject::region(Arena, 0, 72));
  EXPECT_STAGES_REFUSED("same number of votes",
                        it.agree->votes = Subject::region(Arena, 0, 16));
  EXPECT_STAGES_REFUSED("needs an Agree",
                        it.part("evaluate", 0).name = "step:x",
                        it.part("evaluate", 1).name = "step:x");
  EXPECT_STAGES_REFUSED("cannot wait for other ranks",
                        it.part("evaluate", 0).name = "refresh",
                        it.part("evaluate", 1).name = "refresh");
  EXPECT_STAGES_REFUSED("needs several ranks", it.artifact.ranks = 1);
  EXPECT_STAGES_REFUSED("no all-reduce in I16",
                        it.reduce->data->dtype = DType::I16);
  EXPECT_STAGES_REFUSED("unknown combiner",
                        it.reduce->combiner = fb::Combiner{9});
}

TEST(Verifier, ChecksConvolutions) {
  EXPECT_STAGES_REFUSED("unknown kind",
                        it.convolution->computed = fb::Computed{9});
  EXPECT_STAGES_REFUSED("0 groups", it.convolution->groups = 0);
  EXPECT_STAGES_REFUSED("filter is F32 [2, 2, 2, 1]",
                        it.convolution->groups = 1);
  EXPECT_STAGES_REFUSED("stride cannot be [0, 1]",
                        it.convolution->stride[0] = 0);
  EXPECT_STAGES_REFUSED("padding cannot be [0]", it.convolution->padding = {0});
  EXPECT_STAGES_REFUSED("larger than", it.convolution->dilation[1] = 3);
  EXPECT_STAGES_REFUSED("must be F32 [1, 4, 2, 2]",
                        it.convolution->padding[0] = 1);
  EXPECT_STAGES_REFUSED("input must be dense",
                        it.convolution->input->strides[1] = 7);
}

} // namespace
} // namespace quipc::test
