//===- Rules.h - Imports the traced updates of optimizers -------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_RULES_H
#define QUIPC_LIB_IMPORT_RULES_H

#include "Archive.h"
#include "GraphImporter.h"

namespace quipc::importer {

/// Makes the functions that TracedRule.h describes.
class RuleImporter {
public:
  RuleImporter(const OptimizerEntry &optimizer, mlir::SymbolTable &symbols,
               Problems &problems)
      : optimizer(optimizer), symbols(symbols), problems(problems),
        unknown(mlir::UnknownLoc::get(symbols.getOp()->getContext())) {}

  /// The function of rule `name`, with which `group` updates `parameter`.
  mlir::FlatSymbolRefAttr get(const std::string &name,
                              const OptimizerGroup &group, StateOp parameter);

private:
  struct Imported {
    mlir::FlatSymbolRefAttr function;
    /// Null after an error.
    Type weights;
  };

  Imported import(const RuleEntry &rule);
  SmallVector<StateOp> declarePorts(const RuleEntry &rule);

  const OptimizerEntry &optimizer;
  mlir::SymbolTable &symbols;
  Problems &problems;
  mlir::Location unknown;
  llvm::StringMap<Imported> imported;
};

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_RULES_H
