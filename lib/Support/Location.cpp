//===- Location.cpp - Where in the user's model an op came from -----------===//

#include "quipc/Support/Location.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

StringRef quipc::getModulePath(Location location) {
  auto named = location->findInstanceOf<NameLoc>();
  return named ? named.getName().getValue() : StringRef();
}

static std::string describeSource(Location location) {
  if (auto call = location->findInstanceOf<CallSiteLoc>())
    return describeSource(call.getCallee()) + ", called from " +
           describeSource(call.getCaller());
  if (auto line = location->findInstanceOf<FileLineColLoc>())
    return (line.getFilename().getValue() + ":" + Twine(line.getLine())).str();
  return "";
}

std::string quipc::describeLocation(Location location) {
  SmallVector<std::string, 2> parts;
  if (StringRef path = getModulePath(location); !path.empty())
    parts.push_back(("in " + path).str());
  if (std::string source = describeSource(location); !source.empty())
    parts.push_back("at " + source);
  return llvm::join(parts, " ");
}

StringAttr quipc::getConditionMessage(Location location) {
  auto fused = dyn_cast<FusedLocWith<StringAttr>>(location);
  return fused ? fused.getMetadata() : StringAttr();
}
