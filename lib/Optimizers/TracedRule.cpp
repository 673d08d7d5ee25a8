//===- TracedRule.cpp - An update that Python has traced ------------------===//

#include "quipc/Optimizers/TracedRule.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

std::optional<TracedRule> TracedRule::find(GroupAttr group, StringRef parameter,
                                           SymbolTable &symbols) {
  auto rules = group.getOptions().getAs<DictionaryAttr>(kRulesOption);
  auto name = rules ? rules.getAs<FlatSymbolRefAttr>(parameter) : nullptr;
  auto function = name ? symbols.lookup<func::FuncOp>(name.getAttr()) : nullptr;
  return function ? std::optional(TracedRule(function, symbols)) : std::nullopt;
}

void TracedRule::eraseAll(ModuleOp module, SymbolTable &symbols) {
  for (Operation &op : llvm::make_early_inc_range(module.getOps())) {
    auto function = dyn_cast<func::FuncOp>(op);
    auto state = dyn_cast<StateOp>(op);
    // The slot of a result names its function instead.
    if ((function && function.isPrivate()) ||
        (state && state.getRole() == Role::Internal &&
         llvm::is_contained(
             {kWeightsPort, kGradientPort, kNumberPort, kStatePort},
             state.getSlot().value_or(""))))
      symbols.erase(&op);
  }
}

SmallVector<StateOp> TracedRule::getSlots() {
  SmallVector<StateOp> slots;
  for (WriteOp write : function.getOps<WriteOp>())
    if (auto port = symbols->lookup<StateOp>(write.getState());
        port.getSlot() == kStatePort)
      slots.push_back(port);
  return slots;
}

static Value &getTensor(Update &update, StateOp port) {
  if (port.getSlot() == kStatePort)
    return update.state[port.getDisplayName()];
  return port.getSlot() == kWeightsPort ? update.weights : update.gradient;
}

void TracedRule::apply(Update &update) {
  Update before = update;
  IRMapping mapping;
  for (Operation &op : function.front().without_terminator()) {
    if (auto read = dyn_cast<ReadOp>(op)) {
      auto port = symbols->lookup<StateOp>(read.getState());
      mapping.map(read.getResult(), port.getSlot() == kNumberPort
                                        ? update.get(port.getDisplayName())
                                        : getTensor(before, port));
    } else if (auto write = dyn_cast<WriteOp>(op)) {
      getTensor(update, symbols->lookup<StateOp>(write.getState())) =
          mapping.lookup(write.getValue());
    } else {
      update.b.builder.clone(op, mapping);
    }
  }
}
