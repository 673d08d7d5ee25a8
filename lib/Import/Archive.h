//===- Archive.h - The graphs and manifest in a .pt2 file -------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_ARCHIVE_H
#define QUIPC_LIB_IMPORT_ARCHIVE_H

#include "ExportedProgram.h"

namespace quipc::importer {

struct TensorEntry {
  /// Tied tensors share it.
  std::string name;
  bool trainable = false;
};

struct GraphEntry {
  std::string path;
  /// By the tensor's name in the graph's signature.
  std::map<std::string, TensorEntry> tensors;
  ExportedProgram program;
};

struct OptimizerGroup {
  std::vector<std::string> parameters;
  std::map<std::string, double> numbers;
  std::map<std::string, bool> flags;
};

struct OptimizerEntry {
  std::string kind;
  std::vector<OptimizerGroup> groups;
};

/// The manifest, with its graphs. A plain torch.export archive has no manifest,
/// and gets one from its graph.
struct Archive {
  bool isPlain = false;
  /// Empty if plain.
  std::string precision;
  int64_t microBatches = 1;
  std::vector<std::string> inputs;
  std::string modulePrefix;
  std::map<std::string, GraphEntry> graphs;
  std::optional<OptimizerEntry> optimizer;
};

/// Reads only JSON files: neither weights nor pickles.
llvm::Expected<Archive> readArchive(llvm::StringRef path);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_ARCHIVE_H
