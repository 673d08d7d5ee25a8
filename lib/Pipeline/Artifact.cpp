//===- Artifact.cpp - Writes a planned module as a .quip file -------------===//

#include "dialects/Quip/QuipOps.h"
#include "mlir/IR/Threading.h"
#include "quipc/Codegen/Toolchain.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Memory/Lifetimes.h"
#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Support/Annotations.h"
#include "quipc/Support/Location.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace quipc;

static_assert(static_cast<int>(quip::Role::Internal) ==
              static_cast<int>(fb::Role::Internal));

template <typename T>
static T &append(std::vector<std::unique_ptr<T>> &list) {
  return *list.emplace_back(std::make_unique<T>());
}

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

static void addTensors(ModuleOp module, fb::ArtifactT &artifact) {
  using enum fb::SegmentKind;
  for (fb::SegmentKind kind : {State, Derived, Inputs, Status, Arena})
    append(artifact.segments).kind = kind;
  artifact.segments[kArenaSegment]->bytes =
      module->getAttrOfType<IntegerAttr>(kArenaBytesAttr).getInt();

  DenseMap<Attribute, int32_t> numbers;
  for (quip::StateOp state : module.getOps<quip::StateOp>()) {
    size_t segment = *state.getSegment();
    if (segment == artifact.segments.size())
      append(artifact.segments).kind = Module;
    uint64_t &bytes = artifact.segments[segment]->bytes;
    bytes = std::max<uint64_t>(bytes, *state.getOffset() +
                                          state.getCopies() *
                                              quip::bytesOf(state.getType()));
    if (state.getRole() == quip::Role::Internal)
      continue;

    numbers[SymbolRefAttr::get(state)] =
        static_cast<int32_t>(artifact.tensors.size());
    fb::TensorT &tensor = append(artifact.tensors);
    tensor.role = static_cast<fb::Role>(state.getRole());
    tensor.name = state.getDisplayName();
    tensor.dtype = getDType(state.getType().getElementType());
    tensor.shape = state.getType().getShape();
    tensor.segment = segment;
    tensor.offset = *state.getOffset();
    if (state.getCopies() > 1) {
      tensor.shape.resize(std::max<size_t>(tensor.shape.size(), 1), 1);
      tensor.shape.front() *= state.getCopies();
    }

    if (auto range = state->getAttrOfType<DenseI64ArrayAttr>(kIndexRangeAttr)) {
      fb::IndexCheckT &check = append(artifact.index_checks);
      check.tensor = artifact.tensors.size() - 1;
      check.input = numbers.lookup_or(state->getAttr(kIndexInputAttr), -1);
      check.lower = range[0];
      check.upper = range[1];
      check.location = describeLocation(state.getLoc());
    }
  }
  artifact.hyperparameters =
      module->getAttrOfType<DenseF64ArrayAttr>(kHyperparametersAttr)
          .asArrayRef();
}

static fb::Region getRegion(Value view) {
  qexec::BufferOp buffer = qexec::getBufferOf(view);
  auto type = cast<MemRefType>(view.getType());
  int64_t skipped = type.getStridesAndOffset().second *
                    quip::elementBytes(type.getElementType());
  return fb::Region(*buffer.getSegment(), *buffer.getOffset() + skipped,
                    buffer.getBytes() - skipped);
}

static std::unique_ptr<fb::ViewT> getView(Value value) {
  if (!value)
    return nullptr;
  auto type = cast<MemRefType>(value.getType());
  auto view = std::make_unique<fb::ViewT>();
  view->region = std::make_unique<fb::Region>(getRegion(value));
  view->dtype = getDType(type.getElementType());
  view->shape = type.getShape();
  view->strides = ArrayRef<int64_t>(type.getStridesAndOffset().first);
  return view;
}

//===----------------------------------------------------------------------===//
// Commands
//===----------------------------------------------------------------------===//

static fb::MatmulT describe(qexec::MatmulOp op) {
  fb::MatmulT matmul;
  matmul.lhs = getView(op.getLhs());
  matmul.rhs = getView(op.getRhs());
  matmul.addend = getView(op.getAddend());
  matmul.result = getView(op.getOutput());
  matmul.workspace = std::make_unique<fb::Region>(getRegion(op.getWorkspace()));
  return matmul;
}

static fb::AttentionT describe(qexec::AttentionOp op) {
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
  attention.workspace =
      std::make_unique<fb::Region>(getRegion(op.getWorkspace()));
  attention.scale = static_cast<float>(op.getScale().convertToDouble());
  attention.dropout = static_cast<float>(op.getDropout().convertToDouble());
  attention.causal = op.getCausal();
  return attention;
}

static fb::ConvolutionT describe(qexec::ConvolutionOp op) {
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
  convolution.workspace =
      std::make_unique<fb::Region>(getRegion(op.getWorkspace()));
  convolution.stride = op.getStride();
  convolution.padding = op.getPadding();
  convolution.dilation = op.getDilation();
  convolution.groups = op.getGroups();
  return convolution;
}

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

static void addPrograms(ModuleOp module, fb::ArtifactT &artifact) {
  llvm::StringMap<uint32_t> kernels;
  for (auto [number, kernel] : llvm::enumerate(artifact.kernels))
    kernels[kernel->symbol] = number;

  SymbolTable symbols(module);
  for (func::FuncOp function : module.getOps<func::FuncOp>()) {
    fb::ProgramT &program = append(artifact.programs);
    program.name = function.getName();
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
          .Case<qexec::MatmulOp, qexec::ConvolutionOp, qexec::AttentionOp>(
              [&](auto call) { command.operation.Set(describe(call)); })
          .Case([&](qexec::LaunchOp launch) {
            fb::LaunchT described;
            described.kernel = kernels.at(launch.getKernel());
            for (Value view :
                 llvm::concat<Value>(launch.getInputs(), launch.getOutputs()))
              described.operands.push_back(getRegion(view));
            command.operation.Set(std::move(described));
          });
    }
  }
}

//===----------------------------------------------------------------------===//
// Code
//===----------------------------------------------------------------------===//

template <typename Bytes>
static llvm::Error take(llvm::Expected<std::string> code, Bytes &bytes) {
  if (code)
    bytes.assign(code->begin(), code->end());
  return code.takeError();
}

/// One code object per kernel, so that they compile side by side and are cached
/// apart.
static llvm::Error compileForGpu(ArrayRef<std::string> texts,
                                 const CompileOptions &options,
                                 fb::ArtifactT &artifact,
                                 MLIRContext *context) {
  llvm::Expected<Nvrtc> nvrtc = Nvrtc::load(options.nvrtcPath);
  if (!nvrtc)
    return nvrtc.takeError();
  CodeCache cache;
  for (const auto &kernel : artifact.kernels) {
    kernel->code_object = artifact.code_objects.size();
    append(artifact.code_objects);
  }

  std::vector<std::string> problems(texts.size());
  LogicalResult result =
      failableParallelForEachN(context, 0, texts.size(), [&](size_t number) {
        std::string source = getPrelude(Target::Cuda) + texts[number];
        fb::CodeObjectT &code = *artifact.code_objects[number];
        llvm::Error error =
            take(nvrtc->compile(source, "sm_" + std::to_string(options.gpuArch),
                                cache),
                 code.binary);
        if (!error && options.includesPtx)
          error = take(nvrtc->compile(source, "compute_80", cache), code.ptx);
        problems[number] = llvm::toString(std::move(error));
        return success(problems[number].empty());
      });
  // Threads fail for the same reason, so one of them speaks for all.
  return succeeded(result)
             ? llvm::Error::success()
             : llvm::createStringError(*llvm::max_element(problems));
}

static LogicalResult addKernels(ModuleOp module, const CompileOptions &options,
                                fb::ArtifactT &artifact) {
  SmallVector<std::string> texts;
  for (qexec::KernelOp op : module.getOps<qexec::KernelOp>()) {
    FailureOr<KernelSource> source = emitKernel(op, options.target);
    if (failed(source))
      return failure();
    if (source->blocks > std::numeric_limits<int32_t>::max())
      return op.emitError(
          "this kernel needs more blocks than a device can launch");
    fb::KernelT &kernel = append(artifact.kernels);
    kernel.symbol = op.getName();
    kernel.blocks = source->blocks;
    kernel.threads = source->threads;
    texts.push_back(source->text);
  }
  llvm::Error error =
      options.target == Target::Cuda
          ? compileForGpu(texts, options, artifact, module.getContext())
          : take(compileForHost(getPrelude(Target::Cpu) +
                                    llvm::join(texts, "\n"),
                                CodeCache()),
                 append(artifact.code_objects).binary);
  if (error)
    return emitError(UnknownLoc::get(module.getContext()),
                     llvm::toString(std::move(error)));
  return success();
}

LogicalResult quipc::writeArtifact(ModuleOp module,
                                   const CompileOptions &options,
                                   raw_ostream &out) {
  fb::ArtifactT artifact;
  artifact.version = fb::FormatVersion::Current;
  artifact.target =
      options.target == Target::Cuda ? fb::Target::Cuda : fb::Target::Cpu;
  artifact.gpu_arch = options.target == Target::Cuda ? options.gpuArch : 0;
  artifact.deterministic = options.deterministic;
  addTensors(module, artifact);
  if (failed(addKernels(module, options, artifact)))
    return failure();
  addPrograms(module, artifact);
  artifact.plan = describePlan(module, options);
  if (std::optional<std::string> defect = fb::findDefect(artifact))
    return module.emitError("internal error: the artifact is not valid: ")
           << *defect;

  flatbuffers::FlatBufferBuilder builder;
  fb::FinishArtifactBuffer(builder, fb::Artifact::Pack(builder, &artifact));
  out << llvm::toStringRef(
      ArrayRef(builder.GetBufferPointer(), builder.GetSize()));
  return success();
}
