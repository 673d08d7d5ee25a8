//===- Report.h - What the table and the page show --------------*- C++ -*-===//

#ifndef QUIPC_LIB_INSPECT_REPORT_H
#define QUIPC_LIB_INSPECT_REPORT_H

#include "quipc/Format/Artifact_generated.h"
#include "llvm/Support/JSON.h"

namespace quipc {

/// Where one program's temporaries come from, and when they are in use.
struct Profile {
  struct Module {
    std::string path;
    uint64_t bytesAtPeak = 0, mostBytes = 0;
  };

  /// Equal buffers of one module.
  struct Buffers {
    std::string path, type;
    uint64_t bytes, count;
  };

  /// The bytes in use during each command.
  std::vector<uint64_t> live;
  /// The first command at which they are most.
  size_t peak = 0;
  /// These two are largest first. In a model with many modules, `layers.*.mlp`
  /// stands for that module of all the layers.
  std::vector<Module> modules;
  std::vector<Buffers> buffersAtPeak;
};

/// The path, with words around it where it would not read as a module.
std::string describeModule(llvm::StringRef path);

Profile computeProfile(const fb::ProgramT &program);

struct DeviceSummary {
  struct Part {
    llvm::StringRef name;
    uint64_t bytes;
  };

  std::string target;
  /// All memory but the arena.
  std::vector<Part> fixedParts;
  uint64_t arenaBytes = 0, peakLiveBytes = 0, totalBytes = 0;
  std::optional<uint64_t> budget;
  uint64_t kernels = 0, generatedKernels = 0, matmuls = 0, fusedAttentions = 0;
  uint64_t recomputedOps = 0, headChunks = 1, decodedBytes = 0;
  uint64_t rowChunks = 1, hostBytes = 0, copiedBytes = 0;
  /// Where, and why.
  std::vector<std::string> generalAttentions;
};

struct StageSummary {
  uint64_t device = 0;
  std::vector<std::string> modules;
  double milliseconds = 0;
  uint64_t sentBytes = 0;
};

/// A device's work without a wait.
struct SpanSummary {
  uint64_t device = 0;
  std::string kind;
  std::optional<uint64_t> microBatch;
  double begin = 0, end = 0;
};

/// The fields of the artifact's plan.
struct PlanSummary {
  std::string precision;
  std::optional<std::string> gpu;
  std::string sharding = "none";
  uint64_t microBatches = 0, trainableTensors = 0, trainableElements = 0;
  double milliseconds = 0, bubble = 0;
  /// As many as the artifact has.
  std::vector<DeviceSummary> devices;
  std::vector<StageSummary> stages;
  std::vector<SpanSummary> timeline;
};

struct Report {
  llvm::StringRef fileName;
  const fb::ArtifactT &artifact;
  const PlanSummary &plan;
};

/// A few lines on what the step trains and how.
std::vector<std::string> describeStep(const Report &report);

/// "model.norm, model.layers.0 to 7".
std::string describeModules(llvm::ArrayRef<std::string> paths);

void writeTable(const Report &report, llvm::raw_ostream &out);
void writePage(const Report &report, llvm::raw_ostream &out);

} // namespace quipc

#endif // QUIPC_LIB_INSPECT_REPORT_H
