//===- OpTable.cpp - The ATen ops that can be imported --------------------===//

#include "OpTable.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/StringSaver.h"

using llvm::StringRef;

namespace quipc::importer {

static Argument parseDefault(StringRef text) {
  Argument value;
  if (text == "True" || text == "False") {
    value.kind = Argument::Kind::Bool;
    value.integer = text == "True";
  } else if (llvm::to_integer(text, value.integer, 10)) {
    value.kind = Argument::Kind::Int;
    value.number = static_cast<double>(value.integer);
  } else if (llvm::to_float(text, value.number)) {
    value.kind = Argument::Kind::Float;
  } else {
    value.kind = Argument::Kind::String;
    value.text = text.str();
  }
  return value;
}

static Parameter parseParameter(StringRef text) {
  using Kind = Parameter::Kind;
  auto [type, rest] = text.split(' ');
  auto [name, defaultText] = rest.split('=');
  bool isOptional = type.consume_back("?");
  std::optional<Kind> kind = llvm::StringSwitch<std::optional<Kind>>(type)
                                 .Case("Tensor", Kind::Tensor)
                                 .Case("FloatTensor", Kind::FloatTensor)
                                 .Case("IndexTensor", Kind::IndexTensor)
                                 .Case("AnyTensor", Kind::AnyTensor)
                                 .Case("Tensors", Kind::Tensors)
                                 .Case("AnyTensors", Kind::AnyTensors)
                                 .Case("OptionalTensors", Kind::OptionalTensors)
                                 .Case("Operand", Kind::Operand)
                                 .Case("FloatOperand", Kind::FloatOperand)
                                 .Case("Filler", Kind::Filler)
                                 .Case("Mask", Kind::Mask)
                                 .Case("Number", Kind::Number)
                                 .Case("Int", Kind::Int)
                                 .Case("Ints", Kind::Ints)
                                 .Case("Floats", Kind::Floats)
                                 .Case("Dim", Kind::Dim)
                                 .Case("Dims", Kind::Dims)
                                 .Case("Bool", Kind::Bool)
                                 .Case("String", Kind::String)
                                 .Case("ScalarType", Kind::ScalarType)
                                 .Case("Layout", Kind::Layout)
                                 .Case("Hint", Kind::Hint)
                                 .Default(std::nullopt);
  if (!kind)
    llvm::reportFatalInternalError("bad parameter in a signature: " + text);
  return {*kind, name, isOptional || kind == Kind::Hint,
          defaultText.empty() ? Argument() : parseDefault(defaultText)};
}

void OpTable::add(StringRef names, const llvm::Twine &signature, Rule rule,
                  Autocast autocast) {
  OpDefinition definition{{}, rule, autocast, family};
  StringRef saved = llvm::StringSaver(signatures).save(signature);
  for (StringRef parameter : llvm::split(saved, ", "))
    definition.parameters.push_back(parseParameter(parameter));
  for (StringRef name : llvm::split(names, ' '))
    if (!definitions.try_emplace(name, definition).second)
      llvm::reportFatalInternalError("two rules for aten." + name);
}

static constexpr std::pair<StringRef, void (*)(OpTable &)> kFamilies[] = {
    {"Activations", addActivations},
    {"Arithmetic", addArithmetic},
    {"Checks", addChecks},
    {"Convolutions", addConvolutions},
    {"CustomGradients", addCustomGradients},
    {"Experts", addExperts},
    {"Factories", addFactories},
    {"Indexing", addIndexing},
    {"Layers", addLayers},
    {"Losses", addLosses},
    {"Normalization", addNormalization},
    {"Pooling", addPooling},
    {"Products", addProducts},
    {"Quantization", addQuantization},
    {"Random", addRandom},
    {"Rearrangements", addRearrangements},
    {"Recurrences", addRecurrences},
    {"Reductions", addReductions},
    {"Resampling", addResampling},
    {"Scans", addScans},
    {"Special", addSpecial},
    {"Views", addViews},
    {"Windows", addWindows},
};

const OpTable &OpTable::get() {
  static const OpTable table = [] {
    OpTable all;
    for (auto [name, addFamily] : kFamilies) {
      all.family = name;
      addFamily(all);
    }
    return all;
  }();
  return table;
}

const OpDefinition *OpTable::findOverload(StringRef name,
                                          StringRef overload) const {
  auto found = definitions.find((name + "." + overload).str());
  if (found == definitions.end())
    found = definitions.find(name);
  return found == definitions.end() ? nullptr : &found->second;
}

OpTable::Match OpTable::find(StringRef target) const {
  StringRef space;
  std::tie(space, target) = target.split('.');
  if (space != "aten")
    return {findOverload((space + "::" + target.split('.').first).str(), {}),
            false};
  auto [name, overload] = target.split('.');
  if (const OpDefinition *definition = findOverload(name, overload))
    return {definition, false};
  if (name.consume_front("__i"))
    return {findOverload(("__" + name).str(), overload), true};
  if (name.consume_back("_"))
    return {findOverload(name, overload), true};
  return {};
}

void OpTable::print(llvm::raw_ostream &out) const {
  std::vector<std::pair<StringRef, StringRef>> lines;
  for (const auto &[name, definition] : definitions)
    lines.emplace_back(definition.family, name);
  llvm::sort(lines);
  for (auto [group, name] : lines)
    out << group << '\t' << name << '\n';
}

} // namespace quipc::importer
