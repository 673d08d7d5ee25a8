//===- SharedKernels.cpp - One set of kernels for all devices -------------===//

#include "SharedKernels.h"
#include "quipc/Support/Stages.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace quipc;

static bool haveSameCode(qexec::KernelOp one, qexec::KernelOp other) {
  NamedAttrList attributes(one->getAttrDictionary());
  attributes.set(one.getSymNameAttrName(), other.getSymNameAttr());
  return attributes.getDictionary(one.getContext()) ==
             other->getAttrDictionary() &&
         OperationEquivalence::isRegionEquivalentTo(
             &one.getBodyRegion(), &other.getBodyRegion(),
             OperationEquivalence::IgnoreLocations);
}

void quipc::shareKernels(ModuleOp module) {
  DenseMap<std::pair<int64_t, int64_t>, SmallVector<qexec::KernelOp>> bySize;
  for (auto [number, device] : llvm::enumerate(module.getOps<ModuleOp>())) {
    DenseMap<StringAttr, StringAttr> names;
    DenseSet<StringAttr> taken;
    for (qexec::KernelOp kernel :
         llvm::make_early_inc_range(device.getOps<qexec::KernelOp>())) {
      SmallVector<qexec::KernelOp> &known =
          bySize[{kernel.getRows(), kernel.getColumns()}];
      auto *same = llvm::find_if(known, [&](qexec::KernelOp other) {
        return haveSameCode(kernel, other);
      });
      StringAttr name =
          same != known.end()
              ? same->getSymNameAttr()
              : StringAttr::get(module.getContext(),
                                kernel.getName() + "_device" + Twine(number));
      if (same == known.end())
        known.push_back(kernel);
      names[kernel.getSymNameAttr()] = name;
      kernel.setSymNameAttr(name);
      if (!taken.insert(name).second)
        kernel.erase();
    }
    device.walk([&](qexec::LaunchOp launch) {
      launch.setKernelAttr(
          FlatSymbolRefAttr::get(names.at(launch.getKernelAttr().getAttr())));
    });
  }
}

SmallVector<qexec::KernelOp> quipc::listKernels(ModuleOp module) {
  SmallVector<qexec::KernelOp> kernels;
  llvm::StringSet<> names;
  for (ModuleOp device : getDeviceModules(module))
    for (qexec::KernelOp kernel : device.getOps<qexec::KernelOp>())
      if (names.insert(kernel.getName()).second)
        kernels.push_back(kernel);
  return kernels;
}
