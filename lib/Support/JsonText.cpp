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

/// Moves `at` from the opening quote to the closing one.
static StringRef readString(StringRef text, size_t &at) {
  size_t first = ++at;
  while (at < text.size() && text[at] != '"')
    at += text[at] == '\\' ? 2 : 1;
  return text.slice(first, at);
}

SmallVector<StringRef> quipc::sliceJson(StringRef text,
                                        ArrayRef<StringRef> keys) {
  constexpr size_t kRunBytes = 8192;
  SmallVector<StringRef> runs;
  StringRef key;
  for (size_t at = 0, depth = 0, found = 0, start = 0;
       at < text.size() && depth <= kMaxJsonDepth; ++at) {
    char next = text[at];
    bool isAtTop = depth == found + 1,
         isMember = isAtTop && found == keys.size();
    if (next == '"') {
      key = readString(text, at);
    } else if (next == '[' || next == '{') {
      ++depth;
      if (isAtTop && !isMember && key == keys[found]) {
        ++found;
        start = at + 1;
      }
    } else if (next == ']' || next == '}') {
      if (isMember && !text.slice(start, at).trim().empty()) {
        runs.push_back(text.slice(start, at));
        return runs;
      }
      if (isAtTop)
        break;
      --depth;
    } else if (next == ',' && isMember && at - start >= kRunBytes) {
      runs.push_back(text.slice(start, at));
      start = at + 1;
    }
  }
  return {};
}

SmallVector<StringRef> quipc::findJsonObjects(StringRef text, StringRef key) {
  SmallVector<StringRef> objects;
  bool followsKey = false;
  for (size_t at = 0, depth = 0, start = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      followsKey = readString(text, at) == key;
    } else if (text[at] == '{' && (depth > 0 || followsKey)) {
      start = depth++ == 0 ? at : start;
    } else if (text[at] == '}' && depth > 0) {
      if (--depth == 0)
        objects.push_back(text.slice(start, at + 1));
    } else if (text[at] == ',' || text[at] == '[') {
      followsKey = false;
    }
  }
  return objects;
}
