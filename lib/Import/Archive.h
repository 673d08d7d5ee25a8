//===- Archive.h - The graphs and manifest in a .pt2 file -------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_ARCHIVE_H
#define QUIPC_LIB_IMPORT_ARCHIVE_H

#include "ExportedProgram.h"

namespace quipc::importer {

struct TensorEntry {
  /// Tied tensors share it.
  std::string name;
  bool trainable = false;
  /// As `quip.state` describes them.
  bool outside = false, staysWhole = false;
};

class ZipFolder;

struct GraphEntry {
  /// "train", "eval", or either with ":VARIANT".
  std::string name;
  std::string variant;
  std::string path;
  /// 0 until the archive's own number takes its place.
  int64_t microBatches = 0;
  /// The variant whose batch has this graph's as its short last micro-batch.
  std::string continues;
  /// For a graph of the unsplit batch: the rows of one rank's batch, and those
  /// of a micro-batch.
  std::vector<int64_t> unsplitRows;
  /// The names of the outputs after the metrics, which may have any shape.
  std::vector<std::string> results;
  /// By the tensor's name in the graph's signature.
  std::map<std::string, TensorEntry> tensors;
  /// Shared by the graphs of one path.
  std::shared_ptr<ExportedProgram> program;
};

/// The update of one parameter. The graph takes the gradient, the weights, the
/// slots and the numbers, and gives the new weights and slots.
struct RuleEntry {
  Graph graph;
  std::vector<std::string> slots, numbers;
};

struct OptimizerGroup {
  /// Empty for the optimizer's own.
  std::string kind;
  std::vector<std::string> parameters;
  /// In a traced group, one for each parameter.
  std::vector<std::string> rules;
  std::map<std::string, double> numbers;
  std::map<std::string, bool> flags;
};

struct OptimizerEntry {
  std::string kind;
  std::vector<OptimizerGroup> groups;
  std::map<std::string, RuleEntry> rules;
};

/// The manifest, with its graphs. A plain torch.export archive has no manifest,
/// and gets one from its graph.
struct Archive {
  bool isPlain = false;
  /// Empty if plain.
  std::string precision;
  int64_t microBatches = 1;
  std::vector<std::string> inputs;
  /// Those without rows.
  std::vector<std::string> sharedInputs;
  std::string modulePrefix;
  /// The names of the outputs after the loss.
  std::vector<std::string> metrics;
  /// The plain training graph comes first, and the variants last.
  std::vector<GraphEntry> graphs;
  /// The same for the unsplit batch of `ranks` ranks, where `graphs` are those
  /// of one part.
  std::vector<GraphEntry> unsplitGraphs;
  /// None if the archive does not say how many it was exported for.
  std::optional<int64_t> ranks;
  std::optional<OptimizerEntry> optimizer;
};

/// Where an archive keeps a tensor's values.
struct Payload {
  std::string file;
  bool isPickled = false;
  std::optional<TensorRecord> record;
};

/// By the tensor's name in the training graph's signature.
using Payloads = std::map<std::string, Payload>;
llvm::Expected<Payloads> readPayloads(ZipFolder &folder);

/// Reads only JSON files: neither weights nor pickles.
llvm::Expected<Archive> readArchive(llvm::StringRef path);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_ARCHIVE_H
