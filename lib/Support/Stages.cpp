//===- Stages.cpp - What passes record of a partitioned step --------------===//

#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;

SmallVector<ModuleOp> quipc::getDeviceModules(ModuleOp module) {
  SmallVector<ModuleOp> devices(module.getOps<ModuleOp>());
  if (devices.empty())
    devices.push_back(module);
  return devices;
}

SmallVector<int64_t> quipc::getStageDevices(ModuleOp module) {
  SmallVector<int64_t> devices;
  for (quip::StageAttr stage : quip::kStages.get(module))
    devices.push_back(stage.getDevice());
  return devices.empty() ? SmallVector<int64_t>{0} : devices;
}

SmallVector<quip::PartAttr> quipc::getParts(func::FuncOp program) {
  SmallVector<quip::PartAttr> parts = quip::kParts.get(program);
  if (parts.empty())
    parts.push_back(quip::PartAttr::get(program.getContext(), 0,
                                        quip::PartAttr::kNoPhase, 0));
  return parts;
}
