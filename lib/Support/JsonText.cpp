//===- JsonText.cpp - Parses JSON from a file -----------------------------===//

#include "quipc/Support/JsonText.h"

using namespace llvm;
using namespace quipc;

static bool nestsTooDeeply(StringRef json) {
  int64_t depth = 0;
  bool inString = false;
  for (size_t at = 0; at < json.size() && depth <= kMaxJsonDepth; ++at) {
    char next = json[at];
    if (next == '"')
      inString = !inString;
    else if (inString)
      at += next == '\\' ? 1 : 0;
    else if (next == '[' || next == '{')
      ++depth;
    else if (next == ']' || next == '}')
      --depth;
  }
  return depth > kMaxJsonDepth;
}

Expected<json::Value> quipc::parseJson(StringRef text) {
  if (nestsTooDeeply(text))
    return createStringError("nests deeper than the limit of " +
                             Twine(kMaxJsonDepth) + " levels");
  Expected<json::Value> value = json::parse(text);
  if (!value)
    return createStringError("is not JSON: " + toString(value.takeError()));
  return value;
}
