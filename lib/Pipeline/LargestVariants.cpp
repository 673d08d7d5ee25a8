//===- LargestVariants.cpp - The variants that decide a step's memory -----===//

#include "Phases.h"
#include "dialects/Quip/QuipOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "quipc/Support/Names.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace quipc;

/// The sizes of a variant's inputs, one after another.
using Sizes = SmallVector<int64_t>;

static bool isWithin(const Sizes &small, const Sizes &large) {
  return small.size() == large.size() && small != large &&
         llvm::equal(small, large, std::less_equal());
}

/// Those for which a larger variant has a step, or a program of their kind.
static llvm::StringSet<> findSmallPrograms(ModuleOp module) {
  llvm::MapVector<StringRef, Sizes> variants;
  for (quip::StateOp state : module.getOps<quip::StateOp>()) {
    if (state.getRole() != quip::Role::Input)
      continue;
    Sizes &sizes = variants[state.getVariant()];
    sizes.push_back(state.getCopies());
    llvm::append_range(sizes, state.getType().getShape());
  }
  llvm::StringSet<> small;
  auto programs = module.getOps<quip::ProgramOp>();
  for (quip::ProgramOp program : programs) {
    auto [kind, variant] = program.getName().split(kVariantSeparator);
    auto isLarger = [&](quip::ProgramOp other) {
      auto [otherKind, otherVariant] = other.getName().split(kVariantSeparator);
      return (otherKind == kind || otherKind == kStepProgram) &&
             isWithin(variants.lookup(variant), variants.lookup(otherVariant));
    };
    if (!variant.empty() && llvm::any_of(programs, isLarger))
      small.insert(program.getName());
  }
  return small;
}

OwningOpRef<ModuleOp> quipc::keepLargestVariants(ModuleOp module) {
  llvm::StringSet<> small = findSmallPrograms(module);
  if (small.empty())
    return nullptr;
  OwningOpRef<ModuleOp> largest = module.clone();
  llvm::StringSet<> used;
  for (quip::ProgramOp program :
       llvm::make_early_inc_range(largest->getOps<quip::ProgramOp>())) {
    if (small.contains(program.getName())) {
      program.erase();
      continue;
    }
    for (auto name : program.getFunctions().getAsRange<FlatSymbolRefAttr>())
      used.insert(name.getValue());
  }
  for (func::FuncOp function :
       llvm::make_early_inc_range(largest->getOps<func::FuncOp>()))
    if (!used.contains(function.getName()) && !function.isPrivate())
      function.erase();
  return largest;
}
