//===- Compile.cpp - quipc compile ----------------------------------------===//

#include "Command.h"
#include "Diagnostics.h"
#include "SizeParser.h"
#include "TrainingFlags.h"
#include "mlir/IR/AsmState.h"
#include "quipc/Import/Import.h"
#include "quipc/Inspect/Inspect.h"
#include "quipc/Library/Library.h"
#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Target/Cuda.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/BuryPointer.h"
#include "llvm/Support/FileSystem.h"

#include <atomic>

using namespace mlir;
using namespace quipc;
namespace cl = llvm::cl;

static constexpr int64_t kMostDevices = 64, kMostRanks = 1 << 20;
/// For a machine that is not known.
static constexpr int64_t kUsualHostBudget = int64_t{64} << 30;

namespace {
enum class Output : uint8_t {
  Artifact,
  Library,
  Mlir,
  Cuda,
  Cpp,
  Dot,
  Plan,
  Html
};
enum class MessageFormat : uint8_t { Text, Json };

struct CompileCommand : Command {
  CompileCommand()
      : Command("compile",
                "Compile a torch.export archive to a training step") {
    addMlirFlags();
  }

  void addMlirFlags();
  LogicalResult run() override;
  LogicalResult compile(MLIRContext &context);
  LogicalResult checkFlags(Location nowhere);
  LogicalResult write(ModuleOp module, const CompileOptions &options,
                      raw_ostream &out);
  LogicalResult writePage(ModuleOp module, const CompileOptions &options,
                          raw_ostream &out);
  llvm::Error saveLibrary(StringRef artifact, Location nowhere);
  llvm::Error save(StringRef contents, Location nowhere);
  std::string getLibraryName() {
    return name.getNumOccurrences() > 0 ? name : deriveLibraryName(archive);
  }
  std::optional<target::Card> findCard() {
    return target::findCard(gpuArch.getNumOccurrences() > 0
                                ? "sm_" + std::to_string(gpuArch)
                                : gpu.getValue());
  }

  Option<std::string> archive{this, "", "<model.pt2>", cl::Positional,
                              cl::Required};
  Option<std::string> path{
      this, "o", "The file to write; text goes to standard output by default",
      cl::init("-")};
  Option<Output> output{
      this, "emit", "What to write", cl::init(Output::Artifact),
      cl::values(
          clEnumValN(Output::Artifact, "artifact",
                     "A .quip file (the default)"),
          clEnumValN(Output::Library, "lib",
                     "A folder with a C library, its header and its weights"),
          clEnumValN(Output::Mlir, "mlir", "The program as MLIR"),
          clEnumValN(Output::Cuda, "cuda", "The kernels as CUDA"),
          clEnumValN(Output::Cpp, "cpp", "The kernels as the CPU target's C++"),
          clEnumValN(Output::Plan, "plan",
                     "The plan as JSON, without compiling a kernel"),
          clEnumValN(Output::Html, "html",
                     "Likewise, the page of `quipc inspect --html`"),
          clEnumValN(Output::Dot, "dot", "The step's graph, for Graphviz"))};
  Option<std::string> name{this, "name",
                           "The library's name; by default the archive's"};
  Option<Backend> backend{
      this, "target", "What runs the step", cl::init(Backend::Cuda),
      cl::values(
          clEnumValN(Backend::Cuda, "cuda", "An NVIDIA GPU (the default)"),
          clEnumValN(Backend::Cpu, "cpu", "This kind of processor"))};
  Option<std::string> gpu{this, "gpu",
                          "The card to plan for, as `quipc cards` names it",
                          cl::init(target::getDefaultCard().name)};
  Option<unsigned> gpuArch{this, "gpu-arch",
                           "Instead, its compute capability, as 80 for sm_80"};
  Option<Precision> precision{
      this, "precision",
      "For an archive that does not say; bf16 for a GPU, else fp32",
      cl::values(clEnumValN(Precision::Fp32, "fp32", "The model's own types"),
                 clEnumValN(Precision::Bf16, "bf16", "As under CUDA autocast"),
                 clEnumValN(Precision::Fp16, "fp16",
                            "Likewise, with a dynamic loss scale"),
                 clEnumValN(Precision::Fp8, "fp8",
                            "As bf16, but large layers multiply in 8 bits"))};
  Option<bool> allowPlainExport{
      this, "allow-plain-export",
      "Take a plain torch.export archive, of a model that has no custom "
      "backward pass or gradient hook"};
  TrainingFlags training{this};
  Option<Accumulation> accumulation{
      this, "accumulate", "How micro-batches and ranks combine",
      cl::init(Accumulation::Mean),
      cl::values(
          clEnumValN(Accumulation::Mean, "mean",
                     "As the unsplit batch (the default)"),
          clEnumValN(Accumulation::Average, "average",
                     "Their losses are averaged"),
          clEnumValN(Accumulation::Sum, "sum", "Their losses are added"))};
  Option<double> clipGradNorm{this, "clip-grad-norm",
                              "Scale the gradients down to this norm"};
  Option<int64_t> devices{this, "devices",
                          "The number of devices that share the model",
                          cl::init(1)};
  List<std::string> placement{
      this, "placement", "Run a module, and those after it, on that device",
      cl::value_desc("MODULE=DEVICE")};
  Option<int64_t> ranks{this, "ranks",
                        "The number of processes that share each batch",
                        cl::init(1)};
  // MLIR prints --mlir-print-ir-before wider than it reports, and then pads it
  // by a negative count, unless another flag is as wide as this one.
  Flag<cl::list<int64_t, bool, SizeParser>> memoryBudgets{
      this, "memory-budget",
      "The most that the plan may take on a "
      "device, such as 20GiB: one for all, or one each",
      cl::value_desc("BYTES[,BYTES...]"), cl::CommaSeparated};
  Flag<cl::opt<int64_t, false, SizeParser>> hostBudget{
      this, "host-budget",
      "The most pinned host memory with which to meet that; 64 GiB for a GPU",
      cl::value_desc("BYTES")};
  Option<double> hostLink{
      this, "host-link",
      "The speed of copies to the host and back; by default the card's usual",
      cl::value_desc("GB/S")};
  Option<bool> keepDecoded{this, "keep-decoded",
                           "Spend the budget's spare room on decoded weights"};
  Option<bool> deterministic{this, "deterministic",
                             "Give the same bits on every run"};
  Option<bool> skipNonfinite{this, "skip-nonfinite",
                             "Skip steps that are not finite (the default)",
                             cl::init(true)};
  Option<bool> allowUnused{
      this, "allow-unused",
      "Freeze parameters that the loss does not depend on"};
  Option<bool> ptx{this, "ptx", "Include PTX, for other GPUs (the default)",
                   cl::init(true)};
  Option<std::string> nvrtc{this, "nvrtc", "The NVRTC library"};

  // For the Python package and for tests.
  Option<bool> verification{this, "verification-program",
                            "Add a program without dropout", cl::Hidden};
  List<std::string> gradientVariants{
      this, "gradients-of", "Give no other variant a program for its gradients",
      cl::Hidden};
  Option<bool> sparesHost{
      this, "spare-host",
      "Refuse rather than have the step wait for the host's memory",
      cl::Hidden};
  Option<quip::Sharding> sharding{
      this, "sharding", "Shard as an earlier plan did", cl::Hidden,
      cl::values(clEnumValN(quip::Sharding::None, "none", ""),
                 clEnumValN(quip::Sharding::Optimizer, "optimizer", ""),
                 clEnumValN(quip::Sharding::Gradients, "gradients", ""),
                 clEnumValN(quip::Sharding::Weights, "weights", ""))};
  List<std::string> stateLayouts{this, "state-layout",
                                 "Lay the state out as an earlier plan did",
                                 cl::Hidden, cl::CommaSeparated};
  Option<bool> countOverhead{
      this, "count-overhead",
      "Count a GPU's code and graphs, which dwarf a tiny model", cl::Hidden,
      cl::init(true)};
  Option<MessageFormat> messages{
      this,
      "diagnostics",
      "The form of errors and warnings",
      cl::Hidden,
      cl::init(MessageFormat::Text),
      cl::values(clEnumValN(MessageFormat::Text, "text", ""),
                 clEnumValN(MessageFormat::Json, "json", ""))};
  Option<Phase> last{
      this,
      "stop-after",
      "With --emit=mlir, the last phase to run",
      cl::Hidden,
      cl::init(Phase::Order),
      cl::values(clEnumValN(Phase::Import, "import", ""),
                 clEnumValN(Phase::Differentiate, "differentiate", ""),
                 clEnumValN(Phase::Optimize, "optimize", ""),
                 clEnumValN(Phase::Fuse, "fuse", ""))};
};
} // namespace

/// MLIR registers them for the whole program.
void CompileCommand::addMlirFlags() {
  registerPasses();
  registerAsmPrinterCLOptions();
  registerDefaultTimingManagerCLOptions();
  registerMLIRContextCLOptions();
  registerPassManagerCLOptions();
  for (StringRef name :
       {"mlir-print-ir-before", "mlir-print-ir-after",
        "mlir-print-ir-before-all", "mlir-print-ir-after-all",
        "mlir-print-ir-after-failure", "mlir-print-debuginfo", "mlir-timing"}) {
    cl::Option *flag = cl::getRegisteredOptions().lookup(name);
    flag->removeArgument();
    flag->addSubCommand(self);
    flag->addCategory(getCategory());
    flag->addArgument();
  }
}

LogicalResult CompileCommand::checkFlags(Location nowhere) {
  if (output == Output::Artifact && path.getNumOccurrences() == 0)
    return emitError(nowhere, "name the artifact with -o");
  if (output == Output::Library && (path == "-" || path.empty()))
    return emitError(nowhere, "name the library's folder with -o");
  if (llvm::sys::fs::equivalent(archive, path))
    return emitError(nowhere, "-o names the archive itself");
  if (output != Output::Library && name.getNumOccurrences() > 0)
    return emitError(nowhere, "--name needs --emit=lib");
  if (output == Output::Library)
    if (llvm::Error error = checkLibraryName(getLibraryName()))
      return emitError(nowhere, llvm::toString(std::move(error)));
  if (last != Phase::Order && output != Output::Mlir)
    return emitError(nowhere, "--stop-after needs --emit=mlir");
  if (clipGradNorm.getNumOccurrences() > 0 && !(clipGradNorm > 0))
    return emitError(nowhere, "--clip-grad-norm must be positive");
  if (devices < 1 || devices > kMostDevices)
    return emitError(nowhere, "--devices must be from 1 to ") << kMostDevices;
  if (ranks < 1 || ranks > kMostRanks)
    return emitError(nowhere, "--ranks must be from 1 to ") << kMostRanks;
  if (llvm::any_of(memoryBudgets, [](int64_t bytes) { return bytes <= 0; }))
    return emitError(nowhere, "--memory-budget must be positive");
  if (memoryBudgets.size() > 1 && std::ssize(memoryBudgets) != devices)
    return emitError(
        nowhere, "--memory-budget needs one number, or one for each device");
  if (ranks == 1 && sharding != quip::Sharding::None)
    return emitError(nowhere, "--sharding needs several --ranks");
  if (hostBudget < 0)
    return emitError(nowhere, "--host-budget must not be negative");
  if (hostLink.getNumOccurrences() > 0 &&
      !(hostLink >= 1e-3 && hostLink <= 1e6))
    return emitError(nowhere, "--host-link must be from 0.001 to 1000000");
  if (keepDecoded && memoryBudgets.empty())
    return emitError(nowhere, "--keep-decoded needs --memory-budget");
  if (gpu.getNumOccurrences() > 0 && gpuArch.getNumOccurrences() > 0)
    return emitError(nowhere, "give --gpu or --gpu-arch, not both");
  if (gpuArch.getNumOccurrences() > 0 && gpuArch < target::kLeastCapability)
    return emitError(
        nowhere,
        "quipc needs a GPU of compute capability 8.0 (--gpu-arch=80) or later");
  if (!findCard())
    return emitError(nowhere) << "the GPU '" << gpu
                              << "' is not known: choose one that "
                                 "`quipc cards` lists, or name its compute "
                                 "capability, as sm_80 or later";
  if (!target::chooseCudaRelease())
    return emitError(nowhere, target::kBadCudaRelease);
  return success();
}

LogicalResult CompileCommand::write(ModuleOp module,
                                    const CompileOptions &options,
                                    raw_ostream &out) {
  if (output == Output::Artifact || output == Output::Library)
    return writeArtifact(module, options, out);
  if (output == Output::Cuda || output == Output::Cpp)
    return writeKernelSource(
        module, output == Output::Cuda ? Backend::Cuda : Backend::Cpu, out);
  if (output == Output::Html)
    return writePage(module, options, out);
  if (output == Output::Dot)
    writeDot(module, out);
  else if (output == Output::Plan)
    out << describePlan(module, options) << "\n";
  else
    module.print(out);
  return success();
}

LogicalResult CompileCommand::writePage(ModuleOp module,
                                        const CompileOptions &options,
                                        raw_ostream &out) {
  FailureOr<fb::ArtifactT> artifact = outlineArtifact(module, options);
  if (failed(artifact))
    return failure();
  llvm::Expected<std::string> page =
      inspect(*artifact, archive, ReportFormat::Html);
  if (!page)
    return module.emitError(llvm::toString(page.takeError()));
  out << *page;
  return success();
}

llvm::Error CompileCommand::saveLibrary(StringRef artifact, Location nowhere) {
  llvm::Expected<bool> hasWeights = writeLibrary(
      artifact, {getLibraryName(), path, archive, findInstallation()});
  if (hasWeights && !*hasWeights)
    emitWarning(nowhere,
                "the archive has no weights, so pass a file of them to ")
        << getLibraryName() << "_create";
  return hasWeights.takeError();
}

llvm::Error CompileCommand::save(StringRef contents, Location nowhere) {
  if (output == Output::Library)
    return saveLibrary(contents, nowhere);
  bool isFile = path != "-" && (!llvm::sys::fs::exists(path) ||
                                llvm::sys::fs::is_regular_file(path));
  if (output == Output::Artifact && isFile)
    if (llvm::Error error = writeWeightsBeside(contents, archive, path))
      return error;
  return writeOutput(path, contents);
}

LogicalResult CompileCommand::compile(MLIRContext &context) {
  Location nowhere = UnknownLoc::get(&context);
  if (failed(checkFlags(nowhere)))
    return failure();

  ImportOptions importOptions;
  importOptions.accumulation = accumulation;
  importOptions.ranks = ranks;
  importOptions.allowsPlain = allowPlainExport;
  importOptions.defaultPrecision =
      backend == Backend::Cuda ? Precision::Bf16 : Precision::Fp32;
  if (precision.getNumOccurrences() > 0)
    importOptions.precision = precision;
  DefaultTimingManager timer;
  applyDefaultTimingManagerCLOptions(timer);
  TimingScope whole = timer.getRootScope(), part = whole.nest("Import");
  OwningOpRef<ModuleOp> module = importArchive(context, archive, importOptions);
  part.stop();
  if (!module || failed(training.apply(*module)))
    return failure();
  // The process ends next, and erasing each op would take a tenth of its time.
  llvm::scope_exit bury(
      [&] { llvm::BuryPointer(module.release().getOperation()); });

  std::atomic<int> runs = 0;
  CompileOptions options = {
      .backend = backend,
      .card = *findCard(),
      .clipGradNorm = clipGradNorm,
      .devices = devices,
      .placement = llvm::to_vector(placement),
      .ranks = ranks,
      .sharding = sharding.getNumOccurrences() > 0
                      ? std::optional(sharding.getValue())
                      : std::nullopt,
      .memoryBudgets = memoryBudgets.size() == 1
                           ? SmallVector<int64_t>(devices, memoryBudgets[0])
                           : llvm::to_vector(memoryBudgets),
      .hostBudget =
          hostBudget.getNumOccurrences() == 0 && backend == Backend::Cuda
              ? kUsualHostBudget
              : hostBudget.getValue(),
      .hostLinkRate = std::llround(hostLink * 1000),
      .hostsState = !sparesHost,
      .waitsForCopies = !sparesHost,
      .stateLayouts = llvm::to_vector(stateLayouts),
      .countsOverhead = countOverhead,
      .keepsDecoded = keepDecoded,
      .deterministic = deterministic,
      .skipNonfinite = skipNonfinite,
      .allowUnused = allowUnused,
      .verificationProgram = verification,
      .gradientVariants =
          gradientVariants.empty()
              ? std::nullopt
              : std::optional(llvm::to_vector(gradientVariants)),
      .includesPtx = ptx,
      .nvrtcPath =
          nvrtc.empty() ? target::chooseCudaRelease()->nvrtc : nvrtc.getValue(),
      .stockKernels = findInstallation() + "/lib/kernels",
      .runPasses = [&](PassManager &passes, Operation *op) {
        // MLIR tells passes apart by their addresses, which later ones reuse.
        TimingScope own = whole.nest("Passes " + std::to_string(++runs));
        passes.enableTiming(own);
        return success(succeeded(applyPassManagerCLOptions(passes)) &&
                       succeeded(passes.run(op)));
      }};
  std::string contents;
  llvm::raw_string_ostream buffer(contents);
  if (failed(runPipeline(*module, options, last)))
    return failure();
  part = whole.nest("Kernels and output");
  if (failed(write(*module, options, buffer)))
    return failure();

  if (llvm::Error error = save(contents, nowhere))
    return emitError(nowhere, output == Output::Library
                                  ? "cannot make the library: "
                                  : "cannot write ")
           << llvm::toString(std::move(error));
  return success();
}

LogicalResult CompileCommand::run() {
  DialectRegistry registry;
  registerDialects(registry);
  MLIRContext context(registry);
  context.loadAllAvailableDialects();
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler([&](Diagnostic &diagnostic) {
    printDiagnostic(diagnostic, messages == MessageFormat::Json);
  });
  return compile(context);
}

std::unique_ptr<Command> quipc::createCompileCommand() {
  return std::make_unique<CompileCommand>();
}
