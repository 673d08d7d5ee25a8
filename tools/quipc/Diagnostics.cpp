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
  if (!asJson) {
    llvm::errs() << severity << ": " << message << "\n";
    return;
  }
  llvm::json::Object fields{{"severity", severity}, {"message", message}};
  for (const DiagnosticArgument &numbers : diagnostic.getMetadata())
    for (NamedAttribute number : cast<DictionaryAttr>(numbers.getAsAttribute()))
      fields[number.getName().getValue()] =
          cast<IntegerAttr>(number.getValue()).getInt();
  llvm::errs() << llvm::json::Value(std::move(fields)) << "\n";
}
