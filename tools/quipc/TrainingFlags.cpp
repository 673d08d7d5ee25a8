//===- TrainingFlags.cpp - What trains, and with what optimizer -----------===//

#include "TrainingFlags.h"
#include "dialects/Quip/QuipOps.h"
#include "quipc/Pipeline/Pipeline.h"
#include "quipc/Support/Manifest.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/GlobPattern.h"

using namespace mlir;
using namespace quipc;

static bool isGiven(const llvm::cl::Option *flag) {
  return flag->getNumOccurrences() > 0;
}

LogicalResult TrainingFlags::checkNumbers(Location nowhere) {
  for (Number *number : llvm::make_filter_range(numbers, isGiven)) {
    auto refuse = [&] { return emitError(nowhere, "--") << number->ArgStr; };
    bool isBeta = number == &beta1 || number == &beta2;
    if (!std::isfinite(*number) || *number < 0 || (isBeta && *number >= 1))
      return refuse() << " must be at least 0, and "
                      << (isBeta ? "below 1" : "finite");
    if (optimizer == Optimizer::Sgd && (isBeta || number == &eps))
      return refuse() << " is not for SGD";
    if (optimizer != Optimizer::Sgd && number == &momentum)
      return refuse() << " needs --optimizer=sgd";
  }
  return success();
}

/// A pattern never thaws a parameter: the export has checked the backward pass
/// only for those that required a gradient.
LogicalResult TrainingFlags::freezeOthers(ModuleOp module) {
  Location nowhere = UnknownLoc::get(module.getContext());
  DenseSet<quip::StateOp> chosen;
  for (const std::string &text : trainable) {
    llvm::Expected<llvm::GlobPattern> pattern = llvm::GlobPattern::create(text);
    if (!pattern)
      return emitError(nowhere, "--trainable=")
             << text << ": " << llvm::toString(pattern.takeError());
    StringRef example;
    bool matches = false;
    for (quip::StateOp state : module.getOps<quip::StateOp>()) {
      if (state.getRole() != quip::Role::Parameter)
        continue;
      example = state.getDisplayName();
      if (pattern->match(example)) {
        chosen.insert(state);
        matches = true;
      }
    }
    if (!matches)
      return emitError(nowhere, "--trainable=")
             << text << " matches no parameter that requires a gradient"
             << (example.empty() ? "" : ", such as ") << example;
  }
  for (quip::StateOp state : module.getOps<quip::StateOp>())
    if (state.getRole() == quip::Role::Parameter && !chosen.contains(state))
      state.setRole(quip::Role::Frozen);
  return success();
}

void TrainingFlags::setOptimizer(ModuleOp module) {
  setDefaultOptimizer(module, optimizer == Optimizer::Sgd    ? "sgd"
                              : optimizer == Optimizer::Adam ? "adam"
                                                             : "adamw");
  Builder builder(module.getContext());
  NamedAttrList fields(module->getAttrOfType<DictionaryAttr>(kOptimizerAttr));
  NamedAttrList group(
      cast<DictionaryAttr>(cast<ArrayAttr>(fields.get("groups"))[0]));
  for (Number *number : llvm::make_filter_range(numbers, isGiven))
    group.set(llvm::join(llvm::split(number->ArgStr, "-"), "_"),
              builder.getF64FloatAttr(*number));
  fields.set("groups", builder.getArrayAttr(builder.getDictionaryAttr(group)));
  module->setAttr(kOptimizerAttr, builder.getDictionaryAttr(fields));
}

LogicalResult TrainingFlags::apply(ModuleOp module) {
  Location nowhere = UnknownLoc::get(module.getContext());
  if (module->hasAttr(kOptimizerAttr)) {
    SmallVector<llvm::cl::Option *> flags = {&optimizer,
                                             std::addressof(trainable)};
    llvm::append_range(flags, numbers);
    if (auto given = llvm::find_if(flags, isGiven); given != flags.end())
      return emitError(nowhere, "the archive names its optimizer, so --")
             << (*given)->ArgStr << " cannot apply";
    return success();
  }
  if (failed(checkNumbers(nowhere)) ||
      (!trainable.empty() && failed(freezeOthers(module))))
    return failure();
  setOptimizer(module);
  return success();
}
