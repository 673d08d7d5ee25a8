//===- Emitters.cpp - Kernels as source text ------------------------------===//

#include "KernelPrinter.h"
#include "lib/Codegen/Preludes.h"

using namespace mlir;
using namespace quipc;

std::string quipc::getPrelude(Target target) {
  return target == Target::Cuda ? kCudaPrelude : kCpuPrelude;
}

FailureOr<KernelSource> quipc::emitKernel(qexec::KernelOp kernel,
                                          Target target) {
  for (qexec::DecodeOp decode : kernel.getOps<qexec::DecodeOp>())
    return emitDecodeKernel(decode, target);
  return target == Target::Cuda ? emitCudaKernel(kernel)
                                : emitCpuKernel(kernel);
}
