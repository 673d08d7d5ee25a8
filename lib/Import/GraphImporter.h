//===- GraphImporter.h - Turns a graph's nodes into quip ops ----*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_GRAPHIMPORTER_H
#define QUIPC_LIB_IMPORT_GRAPHIMPORTER_H

#include "Call.h"
#include "llvm/ADT/MapVector.h"

namespace quipc::importer {

/// Collects errors, so that one run reports all of them, and each only once
/// however many layers or graphs share its source line.
class Problems {
public:
  void add(mlir::Location location, const Twine &message);
  void add(const Problems &others);
  bool empty() const { return problems.empty(); }
  void emit() const;

private:
  struct Problem {
    /// The first one.
    mlir::Location location;
    /// The module paths with this problem.
    llvm::DenseSet<mlir::Location> places;
  };
  /// By source line and message.
  llvm::MapVector<std::pair<mlir::Location, mlir::StringAttr>, Problem>
      problems;
};

/// A graph's tensors by name. Null stands for one that could not be imported.
using Scope = llvm::StringMap<Tensor *>;

class GraphImporter {
public:
  GraphImporter(Context &context, mlir::OpBuilder &builder,
                StringRef modulePrefix, Problems &problems)
      : context(context), builder(builder), modulePrefix(modulePrefix),
        problems(problems) {}

  /// Adds every node's results to `scope`, which holds the graph's inputs.
  void importNodes(const Graph &graph, Scope &scope);

private:
  mlir::Location locate(const Node &node);
  LogicalResult importNode(const Graph &graph, const Node &node, Scope &scope);
  LogicalResult importCall(const Graph &graph, const Node &node,
                           OpTable::Match op, Scope &scope);
  LogicalResult importRegion(const Node &node, Scope &scope);
  void substituteResults(const Graph &graph, const Node &node, Scope &scope);
  LogicalResult refuse(const Node &node, const Twine &reason);

  Context &context;
  mlir::OpBuilder &builder;
  StringRef modulePrefix;
  Problems &problems;
};

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_GRAPHIMPORTER_H
