//===- TrainingFlags.cpp - What trains, and with what optimizer -----------===//

#include "TrainingFlags.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/GlobPattern.h"

using namespace mlir;
using namespace quipc;

static bool isGiven(const llvm::cl::Option *flag) {
  return flag->getNumOccurrences() > 0;
}

static std::string getHyperparameterOf(const llvm::cl::Option *flag) {
  return llvm::join(llvm::split(flag->ArgStr, "-"), "_");
}

LogicalResult TrainingFlags::checkNumbers(const Optimizer &optimizer,
                                          Location nowhere) {
  for (Number *number : llvm::make_filter_range(numbers, isGiven)) {
    auto refuse = [&] { return emitError(nowhere, "--") << number->ArgStr; };
    bool isBeta = number == &beta1 || number == &beta2;
    if (!std::isfinite(*number) || *number < 0 || (isBeta && *number >= 1))
      return refuse() << " must be at least 0, and "
                      << (isBeta ? "below 1" : "finite");
    if (!optimizer.hasHyperparameter(getHyperparameterOf(number)))
      return refuse() << " is not for --optimizer=" << optimizer.kind;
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

void TrainingFlags::setOptimizer(const Optimizer &optimizer, ModuleOp module) {
  Builder builder(module);
  SmallVector<FlatSymbolRefAttr> parameters;
  for (quip::StateOp state : module.getOps<quip::StateOp>())
    if (state.getRole() == quip::Role::Parameter)
      parameters.push_back(SymbolRefAttr::get(state));
  NamedAttrList options;
  for (auto [name, usual] : optimizer.hyperparameters)
    options.set(name, builder.getF64FloatAttr(usual));
  for (Number *number : llvm::make_filter_range(numbers, isGiven))
    options.set(getHyperparameterOf(number), builder.getF64FloatAttr(*number));
  auto group = quip::GroupAttr::get(module.getContext(), parameters,
                                    builder.getDictionaryAttr(options));
  quip::kOptimizer.set(module, quip::OptimizerAttr::get(module.getContext(),
                                                        optimizer.kind, group));
}

LogicalResult TrainingFlags::apply(ModuleOp module) {
  Location nowhere = UnknownLoc::get(module.getContext());
  if (quip::kOptimizer.has(module)) {
    SmallVector<llvm::cl::Option *> flags = {std::addressof(kind),
                                             std::addressof(trainable)};
    llvm::append_range(flags, numbers);
    if (auto given = llvm::find_if(flags, isGiven); given != flags.end())
      return emitError(nowhere, "the archive names its optimizer, so --")
             << (*given)->ArgStr << " cannot apply";
    return success();
  }
  const Optimizer *optimizer = findOptimizer(kind);
  if (!optimizer)
    return emitError(nowhere, "--optimizer must be one of ")
           << llvm::map_to_vector(listOptimizers(),
                                  std::mem_fn(&Optimizer::kind));
  if (failed(checkNumbers(*optimizer, nowhere)) ||
      (!trainable.empty() && failed(freezeOthers(module))))
    return failure();
  setOptimizer(*optimizer, module);
  return success();
}
