//===- WeightsPhases.cpp - Weight gradients that wait ---------------------===//

#include "quipc/Support/WeightsPhases.h"

using namespace mlir;
using namespace quipc;

static auto isWeightsTurnOf(func::FuncOp function) {
  int64_t stages =
      std::ssize(getStageDevices(function->getParentOfType<ModuleOp>()));
  return [stages](quip::TurnAttr turn) {
    return stages > 1 && isWeightsPhase(turn.getPhase(), stages);
  };
}

bool quipc::defersWeightGradients(func::FuncOp function) {
  return llvm::any_of(quip::kSchedule.get(function), isWeightsTurnOf(function));
}

bool quipc::dropWeightsPhases(ModuleOp device) {
  bool hadAny = false;
  for (func::FuncOp function : device.getOps<func::FuncOp>()) {
    if (!defersWeightGradients(function))
      continue;
    SmallVector<quip::TurnAttr> schedule = quip::kSchedule.get(function);
    llvm::erase_if(schedule, isWeightsTurnOf(function));
    quip::kSchedule.set(function, schedule);
    hadAny = true;
  }
  return hadAny;
}
