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
  auto devices = module->getAttrOfType<DenseI64ArrayAttr>(kStageDevicesAttr);
  return devices ? SmallVector<int64_t>(devices.asArrayRef())
                 : SmallVector<int64_t>{0};
}

SmallVector<Channel> quipc::getChannels(ModuleOp module) {
  SmallVector<Channel> channels;
  if (auto list = module->getAttrOfType<ArrayAttr>(kChannelsAttr))
    for (auto fields : list.getAsRange<DenseI64ArrayAttr>())
      channels.push_back({fields[0], fields[1], fields[2], fields[3]});
  return channels;
}

SmallVector<ProgramPart> quipc::getParts(Operation *program) {
  SmallVector<ProgramPart> parts;
  if (auto fields = program->getAttrOfType<DenseI64ArrayAttr>(kPartsAttr))
    for (int64_t next = 0; next + 2 < fields.size(); next += 3)
      parts.push_back({fields[next], fields[next + 1], fields[next + 2]});
  if (parts.empty())
    parts.push_back({0, ProgramPart::kNoPhase, 0});
  return parts;
}

int64_t quipc::getCount(Operation *op, StringRef name, int64_t otherwise) {
  auto count = op->getAttrOfType<IntegerAttr>(name);
  return count ? count.getValue().getSExtValue() : otherwise;
}
