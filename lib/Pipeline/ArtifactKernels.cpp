//===- ArtifactKernels.cpp - Compiles an artifact's kernels ---------------===//

#include "ArtifactParts.h"
#include "mlir/IR/Threading.h"
#include "quipc/Codegen/Toolchain.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace quipc;

template <typename Bytes>
static llvm::Error take(llvm::Expected<std::string> code, Bytes &bytes) {
  if (code)
    bytes.assign(code->begin(), code->end());
  return code.takeError();
}

/// A kernel's text without that, and without the comment that gives its sizes.
static std::string withoutName(StringRef text, StringRef name) {
  std::string kept;
  for (StringRef line : llvm::split(text, '\n'))
    if (!line.starts_with("//"))
      for (StringRef piece : llvm::split(line, name))
        kept += piece.str() + "\n";
  return kept;
}

/// In generated kernels.
static constexpr int64_t kEffortOfExternal = 16;

/// How many generated kernels are compiled together: few enough to leave work
/// for many cores, and to end before an external kernel does. Only the step
/// decides, so that the cache still has its code when a program is added.
static int64_t countTogether(ModuleOp module) {
  constexpr int64_t kManyCores = 16, kMostTogether = 8;
  DenseSet<Attribute> seen;
  int64_t effort = 0;
  for (ModuleOp device : getDeviceModules(module))
    if (Operation *step = device.lookupSymbol(kStepProgram))
      step->walk([&](qexec::LaunchOp launch) {
        if (seen.insert(launch.getKernelAttr()).second)
          effort += launch.getWork() ? kEffortOfExternal : 1;
      });
  return std::clamp<int64_t>(effort / kManyCores, 1, kMostTogether);
}

namespace {
/// Collects the texts of code objects, and then compiles them side by side.
class KernelWriter {
public:
  KernelWriter(const CompileOptions &options, fb::ArtifactT &artifact,
               int64_t together)
      : options(options), artifact(artifact), together(together) {}

  /// What only other cards launch needs no cubin.
  uint32_t add(qexec::ExternalKernelOp op, bool runsOnOwnCard) {
    auto [known, isNew] = externals.try_emplace(
        {op.getSourceAttr(), op.getSpecificAttr(), op.getContractsAttr()},
        Code{op.getEntry(), programs.size()});
    // A file with an epilogue has one entry, named after the epilogue's kernel.
    StringRef epilogue = op.getEntry();
    bool isJoined = epilogue.consume_front("joined_");
    Code &code = known->second;
    if (isNew && isJoined)
      code = byText.try_emplace(withoutName(op.getSource(), epilogue), code)
                 .first->second;
    if (code.program == programs.size())
      programs.push_back({{op.getSource().str(), files, op.getContracts()},
                          op.getSpecific(),
                          kEffortOfExternal});
    programs[code.program].runsOnOwnCard |= runsOnOwnCard;
    fb::KernelT &kernel = append(artifact.kernels);
    kernel.symbol = isJoined ? code.symbol : op.getEntry();
    kernel.code_object = code.program;
    kernel.blocks = op.getBlocks();
    kernel.threads = op.getThreads();
    kernel.shared_bytes = op.getSharedBytes();
    kernel.awaits_producers = op.getAwaitsProducers();
    kernel.resident_cluster = op.getResidentCluster();
    return artifact.kernels.size() - 1;
  }

  FailureOr<uint32_t> add(qexec::KernelOp op, StringRef variant) {
    auto [known, isNew] =
        generated.try_emplace(op.getName(), artifact.kernels.size());
    if (!isNew)
      return known->second;
    FailureOr<KernelSource> source = emitKernel(op, options.backend);
    if (failed(source))
      return failure();
    if (source->blocks > std::numeric_limits<int32_t>::max())
      return op.emitError(
          "this kernel needs more blocks than a device can launch");
    // Most of a variant's kernels differ from another's only in their grid.
    auto [alike, isFirst] =
        byText.try_emplace(withoutName(source->text, op.getName()) +
                           std::to_string(source->sharedBytes));
    Code code = alike->second;
    if (isFirst || variant.empty())
      code = {op.getName(), addText(*source, variant)};
    programs[code.program].usesWarpGroups |= source->usesWarpGroups;
    if (isFirst)
      alike->second = code;

    fb::KernelT &kernel = append(artifact.kernels);
    kernel.symbol = code.symbol;
    kernel.code_object = code.program;
    kernel.blocks = source->blocks;
    kernel.threads = source->threads;
    kernel.shared_bytes = source->sharedBytes;
    kernel.awaits_producers = options.backend == Backend::Cuda &&
                              options.card.getGeneration().startsEarly;
    return known->second;
  }

  llvm::Error compile(MLIRContext *context, function_ref<void()> meanwhile) {
    if (options.backend == Backend::Cuda)
      if (llvm::Error error = Nvrtc::load(options.nvrtcPath).moveInto(nvrtc))
        return error;
    while (artifact.code_objects.size() < programs.size())
      append(artifact.code_objects);
    // The longest start first, or the last would keep all other cores waiting.
    auto order = llvm::to_vector(llvm::seq(programs.size()));
    llvm::stable_sort(order, [&](size_t one, size_t other) {
      return programs[one].effort > programs[other].effort;
    });
    auto build = [&](size_t number, const CodeCache &from) {
      return compile(programs[number], from, *artifact.code_objects[number]);
    };
    llvm::erase_if(order, [&](size_t number) {
      return !llvm::errorToBool(build(number, cache.withoutBuilding()));
    });
    // NVRTC holds a lock for a quarter of its time, which only processes do not
    // share. They fill the cache, and whatever failed there fails again below.
    {
      Forks forks(
          nvrtc ? order.size() : 0, context->getNumThreads(),
          [&](size_t next) { llvm::consumeError(build(order[next], cache)); });
      meanwhile();
    }
    std::vector<std::string> problems(programs.size());
    LogicalResult result =
        failableParallelForEach(context, order, [&](size_t number) {
          problems[number] = llvm::toString(build(number, cache));
          return success(problems[number].empty());
        });
    // Threads fail for the same reason, so one of them speaks for all.
    return succeeded(result)
               ? llvm::Error::success()
               : llvm::createStringError(*llvm::max_element(problems));
  }

private:
  struct Program {
    GpuSource source;
    bool isSpecific;
    int64_t effort = 0;
    /// Its PTX takes another path, so it is not specific.
    bool usesWarpGroups = false;
    bool runsOnOwnCard = false;
  };

  struct Code {
    StringRef symbol;
    size_t program = 0;
  };

  /// Starting a compiler takes longer than most kernels do, so several go
  /// together. Variants stay apart, so that a new one finds the others in the
  /// cache. Returns the program's number.
  size_t addText(const KernelSource &source, StringRef variant) {
    bool isForGpu = options.backend == Backend::Cuda;
    bool transformsRows = source.sharedBytes != 0 || source.usesWarpGroups;
    size_t number = programs.size();
    if (!transformsRows) {
      size_t &open = openPrograms.try_emplace(variant, number).first->second;
      if (isForGpu && open != number && programs[open].effort == together)
        open = number;
      number = open;
    }
    if (number == programs.size())
      programs.push_back({{getPrelude(options.backend), {}}, false});
    programs[number].source.text += source.text;
    programs[number].runsOnOwnCard = true;
    programs[number].effort += transformsRows ? kEffortOfExternal : 1;
    return number;
  }

  llvm::Error compile(const Program &program, const CodeCache &from,
                      fb::CodeObjectT &code) const {
    if (!nvrtc)
      return take(
          compileForHost(program.source.text, program.source.files, from),
          code.binary);
    auto compileFor = [&](const Twine &architecture) {
      return nvrtc->compile(program.source, architecture.str(), from);
    };
    code.is_specific = program.isSpecific;
    if (program.runsOnOwnCard || code.is_specific)
      if (llvm::Error error =
              take(compileFor(nameArchitecture(options.card.capability,
                                               code.is_specific ||
                                                   program.usesWarpGroups)),
                   code.binary))
        return error;
    if (code.is_specific || !options.includesPtx)
      return llvm::Error::success();
    return take(compileFor("compute_" + Twine(target::kLeastCapability)),
                code.ptx);
  }

  const CompileOptions &options;
  fb::ArtifactT &artifact;
  int64_t together;
  SmallVector<SourceFile> files = listKernelFiles();
  SmallVector<Program> programs;
  /// The code of each source and of each nameless text, and the kernel of each
  /// name.
  DenseMap<std::tuple<Attribute, Attribute, Attribute>, Code> externals;
  llvm::StringMap<Code> byText;
  llvm::StringMap<uint32_t> generated;
  /// For each variant, the program that takes its next kernel.
  llvm::StringMap<size_t> openPrograms;
  std::optional<Nvrtc> nvrtc;
  CodeCache cache{options.stockKernels};
};
} // namespace

/// For each kernel, the first variant that launches it.
static llvm::StringMap<StringRef> findVariants(ModuleOp device) {
  llvm::StringMap<StringRef> variants;
  for (func::FuncOp program : device.getOps<func::FuncOp>()) {
    StringRef variant = program.getName().split(kVariantSeparator).second;
    program.walk([&](qexec::LaunchOp launch) {
      StringRef &first =
          variants.try_emplace(launch.getKernel(), variant).first->second;
      first = std::min(first, variant);
    });
  }
  return variants;
}

static DenseSet<StringAttr> findLaunchedKernels(ModuleOp device,
                                                bool onAnyCard) {
  DenseSet<StringAttr> names;
  auto note = [&](qexec::LaunchOp launch) {
    names.insert(launch.getKernelAttr().getAttr());
  };
  for (func::FuncOp program : device.getOps<func::FuncOp>())
    for (Operation &command : program.getOps())
      if (auto choice = dyn_cast<qexec::ChoiceOp>(command))
        for (Region &alternative : getKeptAlternatives(choice, onAnyCard))
          alternative.walk(note);
      else
        command.walk(note);
  return names;
}

LogicalResult quipc::addKernels(
    ModuleOp module, const CompileOptions &options, fb::ArtifactT &artifact,
    function_ref<LogicalResult(const KernelNumbers &)> meanwhile) {
  KernelWriter writer(options, artifact, countTogether(module));
  KernelNumbers numbers;
  for (ModuleOp device : getDeviceModules(module)) {
    DenseSet<StringAttr> launched =
                             findLaunchedKernels(device, options.includesPtx),
                         own = findLaunchedKernels(device, /*onAnyCard=*/false);
    for (auto op : device.getOps<qexec::ExternalKernelOp>())
      if (launched.contains(op.getSymNameAttr()))
        numbers[op] = writer.add(op, own.contains(op.getSymNameAttr()));
  }
  for (ModuleOp device : getDeviceModules(module)) {
    llvm::StringMap<StringRef> variants = findVariants(device);
    for (auto op : device.getOps<qexec::KernelOp>()) {
      FailureOr<uint32_t> number =
          writer.add(op, variants.lookup(op.getName()));
      if (failed(number))
        return failure();
      numbers[op] = *number;
    }
  }
  LogicalResult result = success();
  if (llvm::Error error = writer.compile(module.getContext(),
                                         [&] { result = meanwhile(numbers); }))
    return emitError(UnknownLoc::get(module.getContext()),
                     llvm::toString(std::move(error)));
  return result;
}
