//===- Interface.cpp - The text of a generated library --------------------===//
//
// A model's own names reach the templates only through `toIdentifier` and
// `toLiteral`.
//
//===----------------------------------------------------------------------===//

#include "Interface.h"
#include "lib/Library/Templates.h"
#include "quipc/Format/Layout.h"
#include "quipc/Format/Message.h"
#include "quipc/Format/Safetensors.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/Mustache.h"

#include <set>

using namespace llvm;
using namespace quipc;

/// Leaves room for the rest of a file's name.
static constexpr size_t kMaxIdentifierLength = 128;

std::string quipc::toIdentifier(StringRef text, StringRef prefix) {
  SmallVector<StringRef> words;
  while (!(text = text.drop_until(isAlnum)).empty()) {
    words.push_back(text.take_while(isAlnum));
    text = text.drop_while(isAlnum);
  }
  if (words.empty() || !isAlpha(words.front().front()))
    words.insert(words.begin(), prefix);
  return join(words, "_").substr(0, kMaxIdentifierLength);
}

std::string quipc::getWeightsFileName(StringRef name) {
  return (name + "_weights.safetensors").str();
}

/// What goes between a C string's quotes.
static std::string toLiteral(StringRef bytes) {
  std::string literal;
  raw_string_ostream(literal).write_escaped(bytes);
  // Two of them could start a trigraph.
  return join(split(literal, "?"), "\\?");
}

/// In the order of `DType`. C has no portable 16-bit float, so those are bits.
static constexpr StringLiteral kElementTypes[] = {
    "uint8_t", "uint8_t",  "int8_t",   "int16_t", "int32_t",
    "int64_t", "uint16_t", "uint16_t", "float",   "double"};

static json::Object describeInput(const fb::TensorT &input, StringRef word,
                                  size_t position) {
  json::Array sizes;
  for (auto [dimension, size] : enumerate(input.shape))
    sizes.push_back(json::Object{{"dimension", dimension}, {"size", size}});
  size_t bytes = fb::tensorBytes(input);
  safetensors::Type type{
      safetensors::dtypeName(static_cast<quipc_dtype>(input.dtype)),
      input.shape};
  // With its ending, no field is a keyword or a system's macro.
  return json::Object{{"field", (word + "_data").str()},
                      {"inputMacro", word.upper()},
                      {"type", kElementTypes[static_cast<size_t>(input.dtype)]},
                      {"description", type.text()},
                      {"sizes", std::move(sizes)},
                      {"elements", bytes / fb::elementBytes(input.dtype)},
                      {"bytes", bytes},
                      {"position", position}};
}

/// Appends '_' and a number to a word that is taken.
static std::string claim(StringSet<> &taken, const std::string &word) {
  std::string unique = word;
  for (int number = 2; !taken.insert(unique).second; ++number)
    unique = word + "_" + std::to_string(number);
  return unique;
}

static json::Array describeInputs(const fb::ArtifactT &artifact,
                                  StringRef variant) {
  json::Array inputs;
  StringSet<> names, words;
  for (const auto &tensor : artifact.tensors)
    if (tensor->role == fb::Role::Input && tensor->variant == variant &&
        names.insert(tensor->name).second)
      inputs.push_back(describeInput(
          *tensor,
          claim(words, StringRef(toIdentifier(tensor->name, "input")).lower()),
          inputs.size()));
  return inputs;
}

static json::Array describePrograms(const fb::ArtifactT &artifact,
                                    StringRef variant) {
  static constexpr std::pair<StringLiteral, StringLiteral> kSummaries[] = {
      {"step", "Forward, backward and update."},
      {"gradients", "Fills the GRADIENT tensors, and changes no state."},
      {"evaluate", "The loss in eval mode. Changes no state."}};
  json::Array programs;
  for (auto [kind, summary] : kSummaries) {
    std::string name = (kind + (variant.empty() ? "" : ":") + variant).str();
    if (any_of(artifact.programs,
               [&](const auto &program) { return program->name == name; }))
      programs.push_back(json::Object{{"program", kind},
                                      {"programName", toLiteral(name)},
                                      {"summary", summary}});
  }
  return programs;
}

static json::Array describeBatches(const fb::ArtifactT &artifact) {
  std::set<StringRef> variants;
  for (const auto &program : artifact.programs)
    variants.insert(StringRef(program->name).split(':').second);
  json::Array batches;
  StringSet<> suffixes;
  for (StringRef variant : variants) {
    json::Array inputs = describeInputs(artifact, variant);
    size_t inputCount = inputs.size();
    std::string suffix =
        variant.empty() ? ""
                        : claim(suffixes, "_" + toIdentifier(variant, "v"));
    batches.push_back(
        json::Object{{"suffix", suffix},
                     {"inputs", std::move(inputs)},
                     {"inputCount", inputCount},
                     {"programs", describePrograms(artifact, variant)}});
  }
  return batches;
}

/// Mustache would print a large number in scientific notation.
static void spellNumbers(json::Value &value) {
  if (std::optional<int64_t> number = value.getAsInteger())
    value = std::to_string(*number);
  else if (json::Array *items = value.getAsArray())
    for_each(*items, spellNumbers);
  else if (json::Object *fields = value.getAsObject())
    for (auto &[key, field] : *fields)
      spellNumbers(field);
}

static std::string render(StringRef text, const json::Value &fields) {
  BumpPtrAllocator allocator;
  StringSaver saver(allocator);
  mustache::MustacheContext context(allocator, saver);
  std::string rendered;
  raw_string_ostream out(rendered);
  mustache::Template(text, context).render(fields, out);
  return rendered;
}

LibraryText quipc::generateLibraryText(const fb::ArtifactT &artifact,
                                       StringRef bytes, StringRef name,
                                       ArrayRef<std::string> dependencies) {
  auto randomState = find_if(artifact.tensors, [](const auto &tensor) {
    return tensor->role == fb::Role::RandomState;
  });
  json::Value fields = json::Object{
      {"name", name},
      {"macro", name.upper()},
      {"weights", getWeightsFileName(name)},
      {"devices", artifact.devices},
      {"groups", fb::groupCount(artifact)},
      {"randomState", randomState - artifact.tensors.begin()},
      {"batches", describeBatches(artifact)},
      {"dependencies", json::Array(map_range(dependencies, toLiteral))},
      {"artifact", toLiteral(bytes)}};
  spellNumbers(fields);
  std::string header = render(kHeaderTemplate, fields);
  return {header, header + render(kSourceTemplate, fields),
          render(kPackageTemplate, fields)};
}
