#include "quipc/Format/Verifier.h"

#include "Checker.h"
#include "quipc/Target/Cards.h"

#include <future>
#include <map>
#include <set>
#include <thread>
#include <utility>

namespace quipc::fb {
namespace {

constexpr uint32_t mostClusterBlocks = 8;

/// The kind of segment in which the runtime expects a role, if it matters.
std::optional<SegmentKind> requiredSegment(Role role) {
  switch (role) {
  case Role::Parameter:
  case Role::Master:
  case Role::OptimizerState:
  case Role::RandomState:
  case Role::LossScale:
    return SegmentKind::State;
  case Role::Input:
    return SegmentKind::Inputs;
  case Role::Loss:
  case Role::GradNorm:
  case Role::Skipped:
  case Role::IndexFault:
  case Role::Metric:
    return SegmentKind::Status;
  default:
    return std::nullopt;
  }
}

/// The type of a role that the runtime reads as one scalar.
std::optional<DType> scalarType(Role role) {
  switch (role) {
  case Role::Loss:
  case Role::GradNorm:
  case Role::Metric:
    return DType::F64;
  case Role::Skipped:
    return DType::Bool;
  case Role::IndexFault:
    return DType::I64;
  default:
    return std::nullopt;
  }
}

class ArtifactVerifier : Checker {
public:
  using Checker::Checker;

  void verify() {
    require(artifact.version == FormatVersion::Current,
            "its format version is ", static_cast<uint32_t>(artifact.version),
            ", and this runtime reads up to version ",
            static_cast<uint32_t>(FormatVersion::Current));
    require(artifact.target <= Target::MAX, "unknown target");
    require(artifact.devices >= 1 && artifact.devices <= mostDevices, "it has ",
            artifact.devices, " devices, and may have 1 to ", mostDevices);
    require(artifact.ranks >= 1 && artifact.ranks <= largestInt32,
            "it cannot have ", artifact.ranks, " ranks");
    verifySegments();
    verifyTensors();
    verifyIndexChecks();
    verifyKernels();
    verifyChannels();
    verifyPrograms();
  }

private:
  void verifyDevice(uint32_t device) const {
    require(device < artifact.devices, "device ", device, " does not exist");
  }

  void verifySegments() {
    std::set<std::tuple<SegmentKind, uint32_t, Space>> seen;
    for (const auto &segment : artifact.segments) {
      subject = concat("segment ", usableBytes.size());
      require(segment->kind <= SegmentKind::MAX, "unknown kind");
      verifyDevice(segment->device);
      require(segment->space == Space::Device ||
                  (segment->space == Space::Host &&
                   (segment->kind == SegmentKind::State ||
                    segment->kind == SegmentKind::Module ||
                    segment->kind == SegmentKind::Arena)),
              "only state, a module's tensor or an arena can lie on the host");
      require(std::in_range<int64_t>(segment->bytes), "a size overflows");
      require(segment->kind == SegmentKind::Module ||
                  segment->kind == SegmentKind::Derived ||
                  seen.emplace(segment->kind, segment->device, segment->space)
                      .second,
              "there is already a segment of kind ",
              EnumNameSegmentKind(segment->kind));
      usableBytes.push_back(segment->bytes);
      if (segment->kind == SegmentKind::Arena &&
          segment->space == Space::Device)
        arenaSizes[segment->device] = segment->bytes;
    }
  }

  void verifyShards(const TensorT &tensor) const {
    if (tensor.shard_elements == 0)
      return;
    require(artifact.ranks > 1 && (tensor.role <= Role::OptimizerState ||
                                   tensor.role == Role::Frozen),
            "cannot be sharded");
    require(std::in_range<int64_t>(tensor.shard_elements), "a size overflows");
    size_t width = elementBytes(tensor.dtype);
    uint64_t bytes = multiply(
        multiply(static_cast<int64_t>(tensor.shard_elements), artifact.ranks),
        static_cast<int64_t>(width));
    require(
        fits(tensor.first_element, tensorBytes(tensor) / width, bytes / width),
        "its shards do not cover it");
  }

  void verifyTensor(const TensorT &tensor) const {
    verifyShape(tensor.shape, tensor.dtype);
    require(tensor.dtype != DType::E4M3, "cannot have 8-bit floats");
    verifyShards(tensor);
    verifyRegion({tensor.segment, tensor.offset, storedBytes(tensor)});
    require(tensor.offset % elementBytes(tensor.dtype) == 0, "is misaligned");

    SegmentKind kind = artifact.segments[tensor.segment]->kind;
    require(requiredSegment(tensor.role).value_or(kind) == kind &&
                (kind != SegmentKind::Inputs || tensor.role == Role::Input),
            "cannot lie in a segment of kind ", EnumNameSegmentKind(kind));
    if (std::optional<DType> dtype = scalarType(tensor.role))
      require(tensor.dtype == *dtype &&
                  tensorBytes(tensor) == elementBytes(*dtype),
              "must be one ", EnumNameDType(*dtype));
    if (tensor.role == Role::Hyperparameters)
      require(tensor.dtype == DType::F64 && tensor.shape.size() == 2 &&
                  std::cmp_equal(tensor.shape[1],
                                 artifact.hyperparameter_names.size()),
              "must be F64 [groups, ", artifact.hyperparameter_names.size(),
              "]");
    if (tensor.role == Role::LossScale)
      require(tensor.dtype == DType::F64 && tensor.shape == Shape{2},
              "must be F64 [2]");
    require(tensor.variant.empty() || tensor.role == Role::Input,
            "only an Input has a variant");
  }

  /// The runtime finds these by their role alone.
  static bool isNameless(Role role) {
    return role == Role::Hyperparameters || role == Role::Loss ||
           role == Role::GradNorm || role == Role::Skipped;
  }

  void verifyReplica(const TensorT &tensor) {
    TensorIdentity identity = identityOf(tensor);
    if (isNameless(tensor.role))
      std::get<1>(identity) = {};
    // An index may be checked on several devices, but the others are reported
    // by one.
    bool isReported =
        scalarType(tensor.role) && tensor.role != Role::IndexFault;
    uint32_t device =
        isReported ? 0 : artifact.segments[tensor.segment]->device;
    require(placed.emplace(identity, device).second, "appears twice");
    const TensorT &first =
        *firstReplicas.emplace(identity, &tensor).first->second;
    require(first.dtype == tensor.dtype && first.shape == tensor.shape &&
                first.shard_elements == tensor.shard_elements &&
                first.first_element == tensor.first_element,
            "differs in type or shape from its replica");
  }

  void verifyTensors() {
    std::vector<size_t> occupants(artifact.segments.size());
    size_t hyperparameterBytes = 0;
    for (const auto &tensor : artifact.tensors) {
      subject = concat("tensor '", tensor->name, "'");
      require(tensor->role <= Role::MAX &&
                  (tensor->role <= Role::OptimizerState ||
                   tensor->role > Role::V1StepCount),
              "unknown role");
      subject = concat(EnumNameRole(tensor->role), " ", subject);
      verifyTensor(*tensor);
      verifyReplica(*tensor);

      if (tensor->role == Role::Hyperparameters)
        hyperparameterBytes = tensorBytes(*tensor);
      if (artifact.segments[tensor->segment]->kind == SegmentKind::Module) {
        require(tensor->offset == 0, "must start its Module segment");
        // Lent memory ends where the tensor does.
        usableBytes[tensor->segment] = storedBytes(*tensor);
      }
      ++occupants[tensor->segment];
    }

    for (size_t index = 0; index < occupants.size(); ++index) {
      subject = concat("segment ", index);
      require(artifact.segments[index]->kind != SegmentKind::Module ||
                  occupants[index] == 1,
              "a Module segment must hold exactly one tensor");
    }
    subject = "hyperparameters";
    require(artifact.hyperparameters.size() * sizeof(double) ==
                hyperparameterBytes,
            "the initial values do not match their tensor");
    const std::vector<std::string> &names = artifact.hyperparameter_names;
    require(std::set(names.begin(), names.end()).size() == names.size(),
            "a name appears twice");
  }

  bool hasRole(size_t tensor, Role role) const {
    return tensor < artifact.tensors.size() &&
           artifact.tensors[tensor]->role == role;
  }

  void verifyIndexChecks() {
    for (const auto &check : artifact.index_checks) {
      subject = concat("index check ", check->location);
      require(hasRole(check->tensor, Role::IndexFault), "tensor ",
              check->tensor, " is not an IndexFault");
      require(check->input == -1 || hasRole(check->input, Role::Input),
              "tensor ", check->input, " is not an Input");
    }
  }

  void verifyCodeObject(uint32_t number) const {
    require(number < artifact.code_objects.size(), "code object ", number,
            " does not exist");
    const CodeObjectT &code = *artifact.code_objects[number];
    require(!code.binary.empty() ||
                (artifact.target == Target::Cuda && !code.ptx.empty()),
            "its code object is empty");
  }

  void verifyKernels() {
    for (const auto &kernel : artifact.kernels) {
      subject = concat("kernel '", kernel->symbol, "'");
      verifyCodeObject(kernel->code_object);
      require(!kernel->v1_epilogue, "only version 1 has epilogues");
      require(artifact.target != Target::Cuda ||
                  (kernel->blocks <= largestInt32 && kernel->threads >= 1 &&
                   kernel->threads <= 1024),
              "CUDA cannot launch ", kernel->blocks, " blocks of ",
              kernel->threads, " threads");
      require(kernel->resident_cluster <= mostClusterBlocks &&
                  kernel->blocks % std::max(kernel->resident_cluster, 1U) == 0,
              kernel->blocks, " blocks do not form clusters of ",
              kernel->resident_cluster);
      require(kernel->shared_bytes <= target::kPortableSharedBytes ||
                  artifact.code_objects[kernel->code_object]->is_specific,
              "not every card has ", kernel->shared_bytes,
              " bytes of shared memory");
    }
  }

  void verifyChannels() {
    for (size_t index = 0; index < artifact.channels.size(); ++index) {
      const ChannelT &channel = *artifact.channels[index];
      subject = concat("channel ", index);
      verifyDevice(channel.sender);
      verifyDevice(channel.receiver);
      require(channel.sender != channel.receiver,
              "has one device at both ends");
      require(channel.slots >= 1, "has no slot");
      require(std::in_range<int64_t>(channel.bytes), "a size overflows");
      multiply(add(static_cast<int64_t>(channel.bytes), segmentAlignment),
               channel.slots);
    }
  }

  std::string nameOf(const ProgramT &program) const {
    return concat("'", program.name, "'",
                  artifact.devices > 1 ? concat(" on device ", program.device)
                                       : "");
  }

  /// Each thread takes a run of programs, so the first defect is reported.
  void verifyAllCommands() const {
    size_t count = artifact.programs.size(),
           threads =
               std::min<size_t>(std::thread::hardware_concurrency() + 1, count);
    auto verifyShare = [&](size_t share) {
      Checker checker = static_cast<const Checker &>(*this);
      for (size_t index = share * count / threads;
           index < (share + 1) * count / threads; ++index) {
        checker.subject = nameOf(*artifact.programs[index]);
        verifyCommands(checker, *artifact.programs[index]);
      }
    };
    std::vector<std::future<void>> shares;
    shares.reserve(threads);
    for (size_t share = 0; share < threads; ++share)
      shares.push_back(std::async(verifyShare, share));
    for (std::future<void> &share : shares)
      share.get();
  }

  void verifyPrograms() {
    std::map<std::string_view, std::map<size_t, const ProgramT *>> partsByName;
    for (const auto &program : artifact.programs) {
      subject = concat("program '", program->name, "'");
      verifyDevice(program->device);
      require(partsByName[program->name]
                  .emplace(program->device, program.get())
                  .second,
              "appears twice");
    }
    verifyAllCommands();
    for (const auto &program : artifact.programs) {
      subject = "a temporary of " + nameOf(*program);
      for (const auto &temporary : program->temporaries)
        verifyTemporary(*temporary, program->commands.size(),
                        arenaSizes[program->device]);
    }
    for (const auto &[name, parts] : partsByName) {
      subject = concat("program '", name, "'");
      require(parts.size() == artifact.devices, "must exist on every device");
      verifyLinksMatch(name, parts);
    }
  }

  void verifyLinksMatch(std::string_view name,
                        const std::map<size_t, const ProgramT *> &parts) const {
    std::map<size_t, std::vector<uint64_t>> sent, received;
    std::vector<uint64_t> votes(parts.size());
    for (auto [device, part] : parts) {
      for (const auto &command : part->commands) {
        const OperationUnion &operation = command->operation;
        if (const SendT *send = operation.AsSend())
          sent[send->channel].push_back(send->data->bytes());
        else if (const ReceiveT *receive = operation.AsReceive())
          received[receive->channel].push_back(receive->data->bytes());
        else if (const AgreeT *agree = operation.AsAgree())
          votes[device] = agree->votes->bytes();
        require(name != "refresh" || !isCollective(operation.type),
                "cannot wait for other ranks");
      }
    }
    require(sent == received,
            "its channels' sends and receives differ in number or size");
    require(std::ranges::count(votes, votes[0]) == std::ssize(votes),
            "its devices must all agree on the same number of votes, or none");
    require(votes[0] != 0 || splitProgramName(name).first != "step" ||
                (artifact.devices == 1 && artifact.ranks == 1),
            "needs an Agree, or an aborted step would be applied");
  }

  void verifyTemporary(const TemporaryT &temporary, size_t commands,
                       uint64_t arenaBytes) const {
    require(temporary.first <= temporary.last && temporary.last < commands,
            "cannot live from command ", temporary.first, " to command ",
            temporary.last, " of ", commands);
    require(fits(temporary.offset, temporary.bytes, arenaBytes),
            temporary.bytes, " bytes at offset ", temporary.offset,
            " lie outside the arena, which has ", arenaBytes);
    verifyShape(temporary.shape, temporary.dtype);
  }

  std::map<size_t, uint64_t> arenaSizes;
  std::set<std::pair<TensorIdentity, uint32_t>> placed;
  std::map<TensorIdentity, const TensorT *> firstReplicas;
};

} // namespace

std::optional<std::string> findDefect(const ArtifactT &artifact) {
  try {
    ArtifactVerifier(artifact).verify();
    return std::nullopt;
  } catch (const Defect &defect) {
    return defect.what();
  }
}

} // namespace quipc::fb
