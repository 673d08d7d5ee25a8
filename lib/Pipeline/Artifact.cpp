//===- Artifact.cpp - Writes a planned module as a .quip file -------------===//

#include "ArtifactParts.h"
#include "Plan.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;

static fb::Role getRole(quip::Role role) {
  // The artifact has a gap where version 1 had more roles.
  constexpr int kGap =
      static_cast<int>(fb::Role::Frozen) - static_cast<int>(quip::Role::Frozen);
  static_assert(static_cast<int>(quip::Role::Metric) + kGap ==
                static_cast<int>(fb::Role::MAX));
  return static_cast<fb::Role>(static_cast<int>(role) +
                               (role >= quip::Role::Frozen ? kGap : 0));
}

static Addresses addSegments(ModuleOp module, uint32_t device,
                             fb::ArtifactT &artifact) {
  using enum fb::SegmentKind;
  Addresses addresses;
  auto add = [&](int64_t own, fb::SegmentKind kind) -> fb::SegmentT & {
    addresses.segments[own] = artifact.segments.size();
    fb::SegmentT &segment = append(artifact.segments);
    segment.kind = kind;
    segment.device = device;
    return segment;
  };
  add(qexec::kStateSegment, State);
  add(qexec::kDerivedSegment, Derived);
  add(qexec::kInputsSegment, Inputs);
  add(qexec::kStatusSegment, Status);
  add(qexec::kArenaSegment, Arena).bytes = quip::kArenaBytes.getOr(module, 0);
  if (int64_t bytes = quip::kHostArenaBytes.getOr(module, 0)) {
    fb::SegmentT &segment = add(qexec::kHostArenaSegment, Arena);
    segment.bytes = bytes;
    segment.space = fb::Space::Host;
  }
  for (quip::StateOp state : module.getOps<quip::StateOp>()) {
    int64_t own = *state.getSegment();
    if (!addresses.segments.contains(own))
      add(own, own == qexec::kHostStateSegment ? State : Module).space =
          state.getOnHost() ? fb::Space::Host : fb::Space::Device;
    uint64_t &bytes = artifact.segments[addresses.segments[own]]->bytes;
    bytes = std::max<uint64_t>(bytes, *state.getOffset() +
                                          state.getCopies() *
                                              quip::bytesOf(state.getType()));
  }
  return addresses;
}

static void addTensors(ModuleOp module, ArrayRef<Addresses> addresses,
                       fb::ArtifactT &artifact) {
  DenseMap<Attribute, int32_t> inputs;
  for (auto [state, device] : listStates(module)) {
    if (state.getRole() == quip::Role::Internal && !state.getHoldsRank() &&
        (!state.getSlot() || state.getWhole()))
      continue;
    if (state.getRole() == quip::Role::Input)
      inputs.try_emplace(SymbolRefAttr::get(state), artifact.tensors.size());
    fb::TensorT &tensor = append(artifact.tensors);
    tensor.role = getRole(state.getRole());
    if (std::optional<StringRef> slot = state.getSlot())
      tensor.name = slot->str() + "/";
    tensor.name += state.getDisplayName();
    tensor.dtype = getDType(state.getType().getElementType());
    tensor.shape = state.getWholeType().getShape();
    if (state.getWhole()) {
      tensor.shard_elements = state.getType().getNumElements();
      tensor.first_element = state.getWholeStart();
    }
    tensor.variant = state.getVariant();
    tensor.segment = addresses[device].segments.at(*state.getSegment());
    tensor.offset = *state.getOffset();
    if (state.getCopies() > 1) {
      tensor.shape.resize(std::max<size_t>(tensor.shape.size(), 1), 1);
      tensor.shape.front() *= state.getCopies();
    }

    if (std::optional<ArrayRef<int64_t>> range = state.getIndexRange()) {
      fb::IndexCheckT &check = append(artifact.index_checks);
      check.tensor = artifact.tensors.size() - 1;
      check.input = inputs.lookup_or(state.getIndexInputAttr(), -1);
      check.lower = range->front();
      check.upper = range->back();
      check.location = describeLocation(state.getLoc());
      if (StringAttr message = getConditionMessage(state.getLoc()))
        check.location += ": " + message.str();
    }
    if (state.getColumns() && artifact.hyperparameter_names.empty()) {
      for (StringRef name : state.getColumns()->getAsValueRange<StringAttr>())
        artifact.hyperparameter_names.push_back(name.str());
      artifact.hyperparameters = *state.getInitial();
    }
  }
}

static LogicalResult addAllButCode(ModuleOp module,
                                   const CompileOptions &options,
                                   const KernelNumbers &kernels,
                                   fb::ArtifactT &artifact) {
  SmallVector<Addresses> addresses;
  for (auto [number, device] : llvm::enumerate(getDeviceModules(module))) {
    addresses.push_back(addSegments(device, number, artifact));
    if (failed(addPrograms(device, options, number, addresses.back(), kernels,
                           artifact)))
      return failure();
  }
  addTensors(module, addresses, artifact);
  for (quip::ChannelAttr channel : quip::kChannels.get(module)) {
    fb::ChannelT &described = append(artifact.channels);
    described.sender = channel.getSender();
    described.receiver = channel.getReceiver();
    described.bytes = channel.getBytes();
    described.slots = channel.getSlots();
  }
  artifact.plan = describePlan(module, options);
  return success();
}

static fb::ArtifactT beginArtifact(const CompileOptions &options) {
  bool isForGpu = options.backend == Backend::Cuda;
  fb::ArtifactT artifact;
  artifact.version = fb::FormatVersion::Current;
  artifact.target = isForGpu ? fb::Target::Cuda : fb::Target::Cpu;
  artifact.gpu_arch = isForGpu ? options.card.capability : 0;
  artifact.deterministic = options.deterministic;
  artifact.devices = options.devices;
  artifact.ranks = options.ranks;
  return artifact;
}

FailureOr<fb::ArtifactT> quipc::outlineArtifact(ModuleOp module,
                                                const CompileOptions &options) {
  fb::ArtifactT artifact = beginArtifact(options);
  KernelNumbers kernels;
  for (ModuleOp device : getDeviceModules(module))
    for (Operation &op : device.getOps())
      if (isa<qexec::KernelOp, qexec::ExternalKernelOp>(op))
        kernels[&op] = 0;
  if (failed(addAllButCode(module, options, kernels, artifact)))
    return failure();
  return artifact;
}

LogicalResult quipc::writeArtifact(ModuleOp module,
                                   const CompileOptions &options,
                                   raw_ostream &out) {
  fb::ArtifactT artifact = beginArtifact(options);
  if (failed(addKernels(
          module, options, artifact, [&](const KernelNumbers &kernels) {
            return addAllButCode(module, options, kernels, artifact);
          })))
    return failure();
  if (std::optional<std::string> defect = fb::findDefect(artifact))
    return module.emitError("internal error: the artifact is not valid: ")
           << *defect;

  out << fb::packArtifact(artifact);
  return success();
}
