//===- ProgramPieces.h - Parses a graph in little memory --------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_PROGRAMPIECES_H
#define QUIPC_LIB_IMPORT_PROGRAMPIECES_H

#include "ExportedProgram.h"

namespace quipc::importer {

/// LLVM's tree takes 4 KiB for each object, and so forty times the text. This
/// parses a few nodes at a time. If it fails, only `fromJSON` can say why.
bool parseInPieces(llvm::StringRef text, ExportedProgram &program);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_PROGRAMPIECES_H
