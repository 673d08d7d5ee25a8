//===- Emitters.cpp - Kernels as source text ------------------------------===//

#include "KernelPrinter.h"
#include "lib/Codegen/Preludes.h"

using namespace mlir;
using namespace quipc;

std::string quipc::getPrelude(Backend backend) {
  return backend == Backend::Cuda ? kCudaPrelude : kCpuPrelude;
}

SmallVector<SourceFile> quipc::listKernelFiles() {
  SmallVector<SourceFile> files = {{"Prelude.h", kCudaPrelude},
                                   {"Scalars.h", kScalarPrelude}};
  for (auto [name, text] : kKernelFiles)
    files.push_back({name, text});
  return files;
}

FailureOr<KernelSource> quipc::emitKernel(qexec::KernelOp kernel,
                                          Backend backend) {
  for (qexec::DecodeOp decode : kernel.getOps<qexec::DecodeOp>())
    return emitDecodeKernel(decode, backend);
  if (backend != Backend::Cuda)
    return emitCpuKernel(kernel);
  std::optional<FailureOr<KernelSource>> source = emitWarpGroupKernel(kernel);
  return source ? std::move(*source) : emitCudaKernel(kernel);
}
