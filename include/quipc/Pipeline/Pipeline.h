//===- Pipeline.h - From an imported model to commands ----------*- C++ -*-===//

#ifndef QUIPC_PIPELINE_PIPELINE_H
#define QUIPC_PIPELINE_PIPELINE_H

#include "dialects/Quip/Annotations.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Target/Cards.h"

namespace quipc {
namespace fb {
struct ArtifactT;
} // namespace fb

/// The points at which compilation can stop.
enum class Phase : uint8_t {
  Import,
  Prepare,
  Differentiate,
  Optimize,
  Fuse,
  Pack,
  Order
};

struct CompileOptions {
  Backend backend = Backend::Cuda;
  target::Card card = target::getDefaultCard();
  /// Asked for kernels before those that the card lists.
  llvm::SmallVector<std::string> providers = {};
  /// 0 for none.
  double clipGradNorm = 0;
  int64_t devices = 1;
  /// Each is MODULE=DEVICE.
  llvm::SmallVector<std::string> placement;
  /// The processes that share each batch.
  int64_t ranks = 1;
  /// Without it, the least that meets the budgets.
  std::optional<quip::Sharding> sharding = {};
  /// For all of a device's memory in the plan: none, or one for each device.
  llvm::SmallVector<int64_t> memoryBudgets;
  /// For the pinned memory of all devices together.
  int64_t hostBudget = 0;
  /// In megabytes a second each way. 0 for the card's usual one.
  int64_t hostLinkRate = 0;
  /// Whether weights and the optimizer's state may go there too.
  bool hostsState = true;
  /// Whether a plan may have the kernels wait long for that memory.
  bool waitsForCopies = true;
  /// None, or for each device the one that an earlier plan has named.
  llvm::SmallVector<std::string> stateLayouts = {};
  /// Whether the budgets include a GPU's code and graphs.
  bool countsOverhead = true;
  /// Whether a budget's spare room goes to decoded weights.
  bool keepsDecoded = false;
  bool deterministic = false;
  bool skipNonfinite = true;
  bool allowUnused = false;
  bool verificationProgram = false;
  /// If present, only these variants and the plain one have a program that
  /// gives the gradients.
  std::optional<llvm::SmallVector<std::string>> gradientVariants = {};
  /// Whether the artifact also holds PTX, for other cards.
  bool includesPtx = true;
  std::string nvrtcPath;
  /// The folder of the kernels that the build compiled ahead, if there is one.
  std::string stockKernels;
  /// Runs each list of passes, and may print their IR or time them.
  std::function<mlir::LogicalResult(mlir::PassManager &, mlir::Operation *)>
      runPasses = &mlir::PassManager::run;
};

/// With the derivative rules and the providers.
void registerDialects(mlir::DialectRegistry &registry);
/// For flags that name passes.
void registerPasses();

mlir::LogicalResult runPipeline(mlir::ModuleOp module,
                                const CompileOptions &options,
                                Phase last = Phase::Order);

// These take a module that has been through the whole pipeline.

/// Compiles the kernels, and writes a `.quip` file.
mlir::LogicalResult writeArtifact(mlir::ModuleOp module,
                                  const CompileOptions &options,
                                  llvm::raw_ostream &out);
/// All of that file but its kernels, which is enough to inspect it.
mlir::FailureOr<fb::ArtifactT> outlineArtifact(mlir::ModuleOp module,
                                               const CompileOptions &options);
mlir::LogicalResult writeKernelSource(mlir::ModuleOp module, Backend backend,
                                      llvm::raw_ostream &out);
/// What the step trains and needs, as JSON.
std::string describePlan(mlir::ModuleOp module, const CompileOptions &options);
/// The step's graph, for Graphviz.
void writeDot(mlir::ModuleOp module, llvm::raw_ostream &out);

} // namespace quipc

#endif // QUIPC_PIPELINE_PIPELINE_H
