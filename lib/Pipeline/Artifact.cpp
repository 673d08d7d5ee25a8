//===- Artifact.cpp - Writes a planned module as a .quip file -------------===//

#include "ArtifactParts.h"
#include "Plan.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Memory/Lifetimes.h"
#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Epilogue.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Parts.h"
#include "quipc/Support/Stages.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace quipc;

static_assert(static_cast<int>(quip::Role::Metric) ==
              static_cast<int>(fb::Role::Metric));

static fb::DType getDType(Type element) {
  using enum fb::DType;
  if (isa<FloatType>(element))
    return element.isBF16()  ? BF16
           : element.isF16() ? F16
           : element.isF32() ? F32
                             : F64;
  constexpr std::array kByLogOfWidth = {Bool, Bool, Bool, I8, I16, I32, I64};
  return element.isUnsignedInteger()
             ? U8
             : kByLogOfWidth[llvm::Log2_32(element.getIntOrFloatBitWidth())];
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

namespace {
/// Numbers one device's segments among those of the artifact.
struct Segments {
  uint32_t operator[](int64_t own) const { return first + own; }

  uint32_t first;
};
} // namespace

static Segments addSegments(ModuleOp module, uint32_t device,
                            fb::ArtifactT &artifact) {
  using enum fb::SegmentKind;
  Segments segments = {static_cast<uint32_t>(artifact.segments.size())};
  auto add = [&](fb::SegmentKind kind) {
    append(artifact.segments).kind = kind;
    artifact.segments.back()->device = device;
  };
  llvm::for_each(std::array{State, Derived, Inputs, Status, Arena}, add);
  artifact.segments[segments[kArenaSegment]]->bytes =
      getCount(module, kArenaBytesAttr, 0);
  for (quip::StateOp state : module.getOps<quip::StateOp>()) {
    uint32_t segment = segments[*state.getSegment()];
    if (segment == artifact.segments.size())
      add(Module);
    uint64_t &bytes = artifact.segments[segment]->bytes;
    bytes = std::max<uint64_t>(bytes, *state.getOffset() +
                                          state.getCopies() *
                                              quip::bytesOf(state.getType()));
  }
  return segments;
}

static void addTensors(ModuleOp module, ArrayRef<Segments> segments,
                       fb::ArtifactT &artifact) {
  DenseMap<Attribute, int32_t> inputs;
  for (auto [state, device] : listStates(module)) {
    if (state.getRole() == quip::Role::Internal && !state->hasAttr(kRankAttr))
      continue;
    if (state.getRole() == quip::Role::Input)
      inputs.try_emplace(SymbolRefAttr::get(state), artifact.tensors.size());
    fb::TensorT &tensor = append(artifact.tensors);
    tensor.role = static_cast<fb::Role>(state.getRole());
    tensor.name = state.getDisplayName();
    tensor.dtype = getDType(state.getType().getElementType());
    tensor.shape = state.getType().getShape();
    tensor.variant = state.getVariant();
    tensor.segment = segments[device][*state.getSegment()];
    tensor.offset = *state.getOffset();
    if (state.getCopies() > 1) {
      tensor.shape.resize(std::max<size_t>(tensor.shape.size(), 1), 1);
      tensor.shape.front() *= state.getCopies();
    }

    if (auto range = state->getAttrOfType<DenseI64ArrayAttr>(kIndexRangeAttr)) {
      fb::IndexCheckT &check = append(artifact.index_checks);
      check.tensor = artifact.tensors.size() - 1;
      check.input = inputs.lookup_or(state->getAttr(kIndexInputAttr), -1);
      check.lower = range[0];
      check.upper = range[1];
      check.location = describeLocation(state.getLoc());
    }
  }
  artifact.hyperparameters =
      getDeviceModules(module)
          .front()
          ->getAttrOfType<DenseF64ArrayAttr>(kHyperparametersAttr)
          .asArrayRef();
}

//===----------------------------------------------------------------------===//
// Commands
//===----------------------------------------------------------------------===//

namespace {
struct CommandWriter {
  fb::Region getRegion(Value view) const {
    qexec::BufferOp buffer = qexec::getBufferOf(view);
    auto type = cast<MemRefType>(view.getType());
    int64_t skipped = type.getStridesAndOffset().second *
                      quip::elementBytes(type.getElementType());
    return fb::Region(segments[*buffer.getSegment()],
                      *buffer.getOffset() + skipped,
                      buffer.getBytes() - skipped);
  }

  std::unique_ptr<fb::Region> makeRegion(Value view) const {
    return std::make_unique<fb::Region>(getRegion(view));
  }

  std::unique_ptr<fb::ViewT> getView(Value value) const {
    if (!value)
      return nullptr;
    auto type = cast<MemRefType>(value.getType());
    auto view = std::make_unique<fb::ViewT>();
    view->region = makeRegion(value);
    view->dtype = getDType(type.getElementType());
    view->shape = type.getShape();
    view->strides = ArrayRef<int64_t>(type.getStridesAndOffset().first);
    return view;
  }

  fb::MatmulT describe(qexec::MatmulOp op) const {
    fb::MatmulT matmul;
    matmul.lhs = getView(op.getLhs());
    matmul.rhs = getView(op.getRhs());
    matmul.addend = getView(op.getAddend());
    matmul.result = getView(op.getOutput());
    matmul.workspace = makeRegion(op.getWorkspace());
    return matmul;
  }

  fb::AttentionT describe(qexec::AttentionOp op) const {
    fb::AttentionT attention;
    std::array views = {
        &attention.query,      &attention.key,      &attention.value,
        &attention.output,     &attention.stats,    &attention.grad_output,
        &attention.grad_query, &attention.grad_key, &attention.grad_value};
    for (auto [view, value] :
         llvm::zip(views, llvm::concat<Value>(op.getInputs(), op.getOutputs())))
      *view = getView(value);
    attention.bias = getView(op.getBias());
    attention.seed = getView(op.getSeed());
    attention.workspace = makeRegion(op.getWorkspace());
    attention.scale = static_cast<float>(op.getScale().convertToDouble());
    attention.dropout = static_cast<float>(op.getDropout().convertToDouble());
    attention.causal = op.getCausal();
    return attention;
  }

  fb::ConvolutionT describe(qexec::ConvolutionOp op) const {
    fb::ConvolutionT convolution;
    convolution.computed = static_cast<fb::Computed>(op.getComputed());
    SmallVector<Value> tensors = op.getInputs();
    tensors.insert(op.getComputed() == qexec::Computed::Output
                       ? tensors.end()
                       : tensors.begin() +
                             (op.getComputed() == qexec::Computed::Filter),
                   op.getOutput());
    convolution.input = getView(tensors[0]);
    convolution.filter = getView(tensors[1]);
    convolution.output = getView(tensors[2]);
    convolution.workspace = makeRegion(op.getWorkspace());
    convolution.stride = op.getStride();
    convolution.padding = op.getPadding();
    convolution.dilation = op.getDilation();
    convolution.groups = op.getGroups();
    return convolution;
  }

  fb::LaunchT describe(qexec::LaunchOp op) const {
    fb::LaunchT launch;
    launch.kernel = kernels.at(op.getKernel());
    launch.joins = getCount(op, kJoinsAttr, 0);
    for (Value view : llvm::concat<Value>(op.getInputs(), op.getOutputs()))
      launch.operands.push_back(getRegion(view));
    return launch;
  }

  template <typename Described, typename OpT>
  Described describeEnd(OpT op) const {
    Described end;
    end.channel = op.getChannel();
    end.data = makeRegion(op.getData());
    return end;
  }
  fb::SendT describe(qexec::SendOp op) const {
    return describeEnd<fb::SendT>(op);
  }
  fb::ReceiveT describe(qexec::ReceiveOp op) const {
    return describeEnd<fb::ReceiveT>(op);
  }

  fb::AllReduceT describe(qexec::AllReduceOp op) const {
    fb::AllReduceT reduction;
    reduction.data = getView(op.getData());
    reduction.combiner = static_cast<fb::Combiner>(op.getCombiner());
    return reduction;
  }

  fb::AgreeT describe(qexec::AgreeOp op) const {
    fb::AgreeT agreement;
    agreement.votes = makeRegion(op.getData());
    return agreement;
  }

  Segments segments;
  const llvm::StringMap<uint32_t> &kernels;
};
} // namespace

/// A kernel's operands are flat, but its rows and columns say more.
static std::vector<int64_t> getShapeForPeople(qexec::ViewOp view,
                                              Operation *command,
                                              SymbolTable &symbols) {
  MemRefType type = view.getType();
  if (auto launch = dyn_cast<qexec::LaunchOp>(command)) {
    auto kernel = symbols.lookup<qexec::KernelOp>(launch.getKernel());
    if (kernel.getRows() > 1 && kernel.getColumns() > 1 &&
        kernel.getRows() * kernel.getColumns() == type.getNumElements())
      return {kernel.getRows(), kernel.getColumns()};
  }
  ArrayRef<int64_t> shape = type.getShape();
  return isa<qexec::MatmulOp>(command) && shape.front() == 1
             ? shape.drop_front()
             : shape;
}

namespace {
/// What a buffer holds from one write to the next.
struct Contents {
  qexec::ViewOp view;
  qexec::CommandOpInterface writer;
  int64_t since = 0, duration = -1;
};
} // namespace

/// Results overwrite operands, so a buffer may hold several values in turn.
static DenseMap<qexec::BufferOp, Contents>
findLongestContents(func::FuncOp function) {
  DenseMap<qexec::BufferOp, Contents> present, longest;
  for (auto [number, command] :
       llvm::enumerate(function.getOps<qexec::CommandOpInterface>())) {
    SmallVector<MemoryEffects::EffectInstance> effects;
    cast<MemoryEffectOpInterface>(*command).getEffects(effects);
    for (const MemoryEffects::EffectInstance &effect : effects) {
      qexec::BufferOp buffer = qexec::getBufferOf(effect.getValue());
      Contents &contents = present[buffer];
      auto now = static_cast<int64_t>(number);
      if (!contents.view || isa<MemoryEffects::Write>(effect.getEffect()))
        contents = {effect.getValue().getDefiningOp<qexec::ViewOp>(), command,
                    now};
      contents.duration = now - contents.since;
      if (contents.duration > longest[buffer].duration)
        longest[buffer] = contents;
    }
  }
  return longest;
}

static void addTemporaries(func::FuncOp function, SymbolTable &symbols,
                           fb::ProgramT &program) {
  DenseMap<qexec::BufferOp, Contents> longest = findLongestContents(function);
  for (auto [buffer, lifetime] : computeLifetimes(function)) {
    if (buffer.getSegment() != kArenaSegment)
      continue;
    Contents contents = longest.at(buffer);
    fb::TemporaryT &temporary = append(program.temporaries);
    temporary.offset = *buffer.getOffset();
    temporary.bytes = buffer.getBytes();
    temporary.first = lifetime.first;
    temporary.last = lifetime.last;
    temporary.label = getModulePath(contents.writer.getLoc());
    temporary.dtype = getDType(contents.view.getType().getElementType());
    temporary.shape =
        getShapeForPeople(contents.view, contents.writer, symbols);
    TypeSwitch<Operation *>(contents.writer)
        .Case<qexec::MatmulOp, qexec::ConvolutionOp, qexec::AttentionOp>(
            [&](auto call) {
              temporary.workspace =
                  call.getWorkspace() == contents.view.getResult();
            });
  }
}

static void addPrograms(ModuleOp module, uint32_t device, Segments segments,
                        fb::ArtifactT &artifact) {
  llvm::StringMap<uint32_t> kernels;
  for (auto [number, kernel] : llvm::enumerate(artifact.kernels))
    kernels[kernel->symbol] = number;

  SymbolTable symbols(module);
  for (func::FuncOp function : module.getOps<func::FuncOp>()) {
    fb::ProgramT &program = append(artifact.programs);
    program.name = function.getName();
    program.device = device;
    addTemporaries(function, symbols, program);
    DenseMap<Value, uint32_t> numbers;
    for (qexec::CommandOpInterface op :
         function.getOps<qexec::CommandOpInterface>()) {
      numbers[op->getResult(0)] = program.commands.size();
      fb::CommandT &command = append(program.commands);
      command.label = getModulePath(op.getLoc());
      for (Value token : op.getAfter())
        command.after.push_back(numbers.at(token));
      TypeSwitch<Operation *>(op)
          .Case<qexec::LaunchOp, qexec::MatmulOp, qexec::ConvolutionOp,
                qexec::AttentionOp, qexec::SendOp, qexec::ReceiveOp,
                qexec::AllReduceOp, qexec::AgreeOp>([&](auto own) {
            command.operation.Set(
                CommandWriter{segments, kernels}.describe(own));
          });
    }
  }
}

LogicalResult quipc::writeArtifact(ModuleOp module,
                                   const CompileOptions &options,
                                   raw_ostream &out) {
  fb::ArtifactT artifact;
  artifact.version = fb::FormatVersion::Current;
  artifact.target =
      options.target == Target::Cuda ? fb::Target::Cuda : fb::Target::Cpu;
  artifact.gpu_arch =
      options.target == Target::Cuda ? options.card.capability : 0;
  artifact.deterministic = options.deterministic;
  artifact.devices = options.devices;
  artifact.ranks = options.ranks;
  if (failed(addKernels(module, options, artifact)))
    return failure();
  SmallVector<Segments> segments;
  for (auto [number, device] : llvm::enumerate(getDeviceModules(module))) {
    segments.push_back(addSegments(device, number, artifact));
    addPrograms(device, number, segments.back(), artifact);
  }
  addTensors(module, segments, artifact);
  for (Channel channel : getChannels(module)) {
    fb::ChannelT &described = append(artifact.channels);
    described.sender = channel.sender;
    described.receiver = channel.receiver;
    described.bytes = channel.bytes;
    described.slots = channel.slots;
  }
  artifact.plan = describePlan(module, options);
  if (std::optional<std::string> defect = fb::findDefect(artifact))
    return module.emitError("internal error: the artifact is not valid: ")
           << *defect;

  out << fb::packArtifact(artifact);
  return success();
}
