//===- Diagnostics.cpp - Messages for people and for programs -------------===//

#include "Diagnostics.h"
#include "quipc/Support/Location.h"
#include "llvm/Support/JSON.h"

using namespace mlir;

static std::string describe(Diagnostic &diagnostic) {
  std::string place = quipc::describeLocation(diagnostic.getLocation());
  return place.empty() ? diagnostic.str() : diagnostic.str() + "\n  " + place;
}

void quipc::printDiagnostic(Diagnostic &diagnostic, bool asJson) {
  StringRef severity = diagnostic.getSeverity() == DiagnosticSeverity::Error
                           ? "error"
                           : "warning";
  std::string message = describe(diagnostic);
  for (Diagnostic &note : diagnostic.getNotes())
    message += "\nnote: " + describe(note);
  if (asJson)
    llvm::errs() << llvm::json::Value(llvm::json::Object{{"severity", severity},
                                                         {"message", message}})
                 << "\n";
  else
    llvm::errs() << severity << ": " << message << "\n";
}
