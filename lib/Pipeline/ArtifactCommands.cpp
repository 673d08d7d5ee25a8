//===- ArtifactCommands.cpp - Writes a device's programs ------------------===//

#include "ArtifactParts.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Memory/Lifetimes.h"
#include "quipc/Providers/Providers.h"
#include "quipc/Support/Location.h"

using namespace mlir;
using namespace quipc;

//===----------------------------------------------------------------------===//
// Commands
//===----------------------------------------------------------------------===//

static fb::Pointer describePointer(qexec::PointerAttr pointer) {
  return fb::Pointer(pointer.getAt(), pointer.getOperand(),
                     pointer.getOffset());
}

static std::unique_ptr<fb::ArgumentsT>
describeArguments(qexec::ArgumentsAttr attribute) {
  auto arguments = std::make_unique<fb::ArgumentsT>();
  llvm::append_range(arguments->bytes,
                     attribute.getBytes().getValues<int8_t>());
  llvm::append_range(arguments->passed, attribute.getPassed().asArrayRef());
  for (Attribute field : attribute.getFields()) {
    if (auto pointer = dyn_cast<qexec::PointerAttr>(field)) {
      arguments->pointers.push_back(describePointer(pointer));
      continue;
    }
    auto map = cast<qexec::TensorMapAttr>(field);
    fb::TensorMapT &described = append(arguments->tensor_maps);
    described.data =
        std::make_unique<fb::Pointer>(describePointer(map.getData()));
    described.element_bytes = map.getElementBytes();
    described.swizzle_bytes = map.getSwizzleBytes();
    described.extents = map.getExtents().asArrayRef();
    described.strides = map.getStrides().asArrayRef();
    described.box = map.getBox().asArrayRef();
  }
  return arguments;
}

static void setWork(fb::CommandT &command, StringRef kind, StringRef name,
                    int64_t bytes, double flops, Type element) {
  command.work = std::make_unique<fb::WorkT>();
  command.work->kind = kind;
  command.work->name = name;
  command.work->bytes = static_cast<double>(bytes);
  command.work->flops = flops;
  command.work->dtype = getDType(element);
}

namespace {
struct CommandWriter {
  void write(Operation *op, fb::CommandT &command) const {
    command.label = getModulePath(op->getLoc());
    TypeSwitch<Operation *>(op)
        .Case<qexec::LaunchOp, qexec::CallOp, qexec::ChoiceOp,
              qexec::HostCopyOp, qexec::SendOp, qexec::ReceiveOp,
              qexec::AllReduceOp, qexec::AllGatherOp, qexec::ReduceScatterOp,
              qexec::AgreeOp>([&](auto own) { describe(own, command); });
  }

  void describe(qexec::LaunchOp op, fb::CommandT &command) const {
    fb::LaunchT launch;
    launch.kernel = kernels.at(symbols.lookup(op.getKernelAttr().getAttr()));
    launch.inputs = op.getInputs().size();
    for (Value view : llvm::concat<Value>(op.getInputs(), op.getOutputs()))
      launch.operands.push_back(addresses.getRegion(view));
    if (qexec::ArgumentsAttr arguments = op.getArgumentsAttr())
      launch.arguments = describeArguments(arguments);
    command.operation.Set(std::move(launch));
    if (qexec::WorkAttr work = op.getWorkAttr())
      setWork(command, work.getKind(), work.getName(), work.getBytes(),
              static_cast<double>(work.getFlops()), work.getElement());
  }

  void describe(qexec::CallOp call, fb::CommandT &command) const {
    providers.byName.find(*call.getProvider())
        ->second->describe(call, addresses, command.operation);
    quip::LibraryOpInterface op = call.getOp();
    quip::Arithmetic arithmetic = op.getArithmetic();
    setWork(command, op.getProfileKind(), op.describe(), countTraffic(call),
            arithmetic.flops, arithmetic.element);
  }

  void describe(qexec::ChoiceOp op, fb::CommandT &command) const {
    fb::ChoiceT choice;
    choice.timed = op.getTimed();
    for (Region &region : getKeptAlternatives(op, options.includesPtx)) {
      fb::AlternativeT &alternative = append(choice.alternatives);
      for (Operation &step : region.front())
        write(&step, append(alternative.steps));
    }
    command.operation.Set(std::move(choice));
  }

  void describe(qexec::HostCopyOp op, fb::CommandT &command) const {
    fb::HostCopyT copy;
    copy.source =
        std::make_unique<fb::Region>(addresses.getRegion(op.getSource()));
    copy.destination =
        std::make_unique<fb::Region>(addresses.getRegion(op.getDestination()));
    command.operation.Set(std::move(copy));
  }

  template <typename Described, typename OpT>
  Described describeEnd(OpT op) const {
    Described end;
    end.channel = op.getChannel();
    end.data = std::make_unique<fb::Region>(addresses.getRegion(op.getData()));
    return end;
  }
  void describe(qexec::SendOp op, fb::CommandT &command) const {
    command.operation.Set(describeEnd<fb::SendT>(op));
  }
  void describe(qexec::ReceiveOp op, fb::CommandT &command) const {
    command.operation.Set(describeEnd<fb::ReceiveT>(op));
  }

  void describe(qexec::AllReduceOp op, fb::CommandT &command) const {
    fb::AllReduceT reduction;
    reduction.data = addresses.getView(op.getData());
    reduction.combiner = static_cast<fb::Combiner>(op.getCombiner());
    command.operation.Set(std::move(reduction));
  }

  /// Its region ends where it does, and not with its buffer.
  std::unique_ptr<fb::ViewT> getDenseView(Value dense) const {
    std::unique_ptr<fb::ViewT> view = addresses.getView(dense);
    *view->region =
        fb::Region(view->region->segment(), view->region->offset(),
                   quip::bytesOf(cast<MemRefType>(dense.getType())));
    return view;
  }

  void describe(qexec::AllGatherOp op, fb::CommandT &command) const {
    fb::AllGatherT gather;
    gather.shard = std::move(getDenseView(op.getSource())->region);
    gather.whole = std::move(getDenseView(op.getDestination())->region);
    command.operation.Set(std::move(gather));
  }

  void describe(qexec::ReduceScatterOp op, fb::CommandT &command) const {
    fb::ReduceScatterT scatter;
    scatter.whole = getDenseView(op.getSource());
    scatter.shard = getDenseView(op.getDestination());
    command.operation.Set(std::move(scatter));
  }

  void describe(qexec::AgreeOp op, fb::CommandT &command) const {
    fb::AgreeT agreement;
    agreement.votes =
        std::make_unique<fb::Region>(addresses.getRegion(op.getData()));
    command.operation.Set(std::move(agreement));
  }

  const CompileOptions &options;
  const Addresses &addresses;
  const KernelNumbers &kernels;
  const Providers &providers;
  SymbolTable &symbols;
};
} // namespace

//===----------------------------------------------------------------------===//
// Temporaries, for people
//===----------------------------------------------------------------------===//

/// A kernel's operands are flat, but its rows and columns say more.
static std::vector<int64_t> getShapeForPeople(qexec::ViewOp view,
                                              Operation *command,
                                              SymbolTable &symbols) {
  MemRefType type = view.getType();
  if (auto launch = dyn_cast<qexec::LaunchOp>(command)) {
    auto kernel = symbols.lookup<qexec::KernelOp>(launch.getKernel());
    if (kernel && kernel.getRows() > 1 && kernel.getColumns() > 1 &&
        kernel.getRows() * kernel.getColumns() == type.getNumElements())
      return {kernel.getRows(), kernel.getColumns()};
  }
  return type.getShape();
}

namespace {
/// What a buffer holds from one write to the next.
struct Contents {
  qexec::ViewOp view;
  Operation *writer = nullptr;
  int64_t since = 0, duration = -1;
};
} // namespace

/// Results overwrite operands, so a buffer may hold several values in turn.
static DenseMap<qexec::BufferOp, Contents>
findLongestContents(func::FuncOp function) {
  DenseMap<qexec::BufferOp, Contents> present, longest;
  for (auto [number, command] :
       llvm::enumerate(function.getOps<qexec::CommandOpInterface>())) {
    auto now = static_cast<int64_t>(number);
    for (Operation *step : qexec::getSteps(command)) {
      for (const MemoryEffects::EffectInstance &effect :
           qexec::getEffects(step)) {
        qexec::BufferOp buffer = qexec::getBufferOf(effect.getValue());
        Contents &contents = present[buffer];
        if (!contents.view || isa<MemoryEffects::Write>(effect.getEffect()))
          contents = {effect.getValue().getDefiningOp<qexec::ViewOp>(), step,
                      now};
        contents.duration = now - contents.since;
        if (contents.duration > longest[buffer].duration)
          longest[buffer] = contents;
      }
    }
  }
  return longest;
}

static void addTemporaries(func::FuncOp function, SymbolTable &symbols,
                           fb::ProgramT &program) {
  DenseMap<qexec::BufferOp, Contents> longest = findLongestContents(function);
  for (auto [buffer, lifetime] : computeLifetimes(function)) {
    if (buffer.getSegment() != qexec::kArenaSegment ||
        !longest.contains(buffer))
      continue;
    Contents contents = longest.at(buffer);
    fb::TemporaryT &temporary = append(program.temporaries);
    temporary.offset = *buffer.getOffset();
    temporary.bytes = buffer.getBytes();
    temporary.first = lifetime.first;
    temporary.last = lifetime.last;
    temporary.label = getModulePath(contents.writer->getLoc());
    temporary.dtype = getDType(contents.view.getType().getElementType());
    temporary.shape =
        getShapeForPeople(contents.view, contents.writer, symbols);
    auto call = dyn_cast<qexec::CallOp>(contents.writer);
    temporary.workspace =
        call && call.getWorkspace() == contents.view.getResult();
  }
}

LogicalResult quipc::addPrograms(ModuleOp module, const CompileOptions &options,
                                 uint32_t device, const Addresses &addresses,
                                 const KernelNumbers &kernels,
                                 fb::ArtifactT &artifact) {
  FailureOr<Providers> providers = Providers::of(module);
  if (failed(providers))
    return failure();
  SymbolTable symbols(module);
  CommandWriter writer = {options, addresses, kernels, *providers, symbols};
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
      writer.write(op, command);
      for (Value token : op.getAfter())
        command.after.push_back(numbers.at(token));
    }
  }
  return success();
}
