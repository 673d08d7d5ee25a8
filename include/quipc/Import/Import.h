//===- Import.h - Reads torch.export archives -------------------*- C++ -*-===//

#ifndef QUIPC_IMPORT_IMPORT_H
#define QUIPC_IMPORT_IMPORT_H

#include "dialects/Quip/Annotations.h"
#include "mlir/IR/OwningOpRef.h"

#include <optional>

namespace quipc {

using quip::Accumulation;
using quip::Precision;

struct ImportOptions {
  /// Overrides the default; an archive exported for another precision is
  /// refused.
  std::optional<Precision> precision;
  /// For an archive that does not say.
  Precision defaultPrecision = Precision::Fp32;
  Accumulation accumulation = Accumulation::Mean;
  int64_t ranks = 1;
  /// Accepts an archive that torch.export wrote without quipc's checks.
  bool allowsPlain = false;
};

/// Gives a quip module, or null after reporting errors through the context.
mlir::OwningOpRef<mlir::ModuleOp> importArchive(mlir::MLIRContext &context,
                                                llvm::StringRef path,
                                                const ImportOptions &options);

/// Prints a line for each op that has a rule: its family, a tab, and its name
/// as "add" for all overloads or as "max.dim" for one.
void printImportedOps(llvm::raw_ostream &out);

} // namespace quipc

#endif // QUIPC_IMPORT_IMPORT_H
