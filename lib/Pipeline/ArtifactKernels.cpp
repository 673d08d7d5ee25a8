//===- ArtifactKernels.cpp - Compiles an artifact's kernels ---------------===//

#include "ArtifactParts.h"
#include "SharedKernels.h"
#include "mlir/IR/Threading.h"
#include "quipc/Codegen/Toolchain.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace quipc;

template <typename Bytes>
static llvm::Error take(llvm::Expected<std::string> code, Bytes &bytes) {
  if (code)
    bytes.assign(code->begin(), code->end());
  return code.takeError();
}

/// One code object per kernel, so that they compile side by side and are cached
/// apart.
static llvm::Error compileForGpu(ArrayRef<std::string> texts,
                                 const CompileOptions &options,
                                 fb::ArtifactT &artifact,
                                 MLIRContext *context) {
  llvm::Expected<Nvrtc> nvrtc = Nvrtc::load(options.nvrtcPath);
  if (!nvrtc)
    return nvrtc.takeError();
  CodeCache cache;
  for (const auto &kernel : artifact.kernels) {
    kernel->code_object = artifact.code_objects.size();
    append(artifact.code_objects);
  }

  std::vector<std::string> problems(texts.size());
  LogicalResult result =
      failableParallelForEachN(context, 0, texts.size(), [&](size_t number) {
        std::string source = getPrelude(Target::Cuda) + texts[number];
        fb::CodeObjectT &code = *artifact.code_objects[number];
        llvm::Error error =
            take(nvrtc->compile(source, "sm_" + std::to_string(options.gpuArch),
                                cache),
                 code.binary);
        if (!error && options.includesPtx)
          error = take(nvrtc->compile(source, "compute_80", cache), code.ptx);
        problems[number] = llvm::toString(std::move(error));
        return success(problems[number].empty());
      });
  // Threads fail for the same reason, so one of them speaks for all.
  return succeeded(result)
             ? llvm::Error::success()
             : llvm::createStringError(*llvm::max_element(problems));
}

LogicalResult quipc::addKernels(ModuleOp module, const CompileOptions &options,
                                fb::ArtifactT &artifact) {
  SmallVector<std::string> texts;
  for (qexec::KernelOp op : listKernels(module)) {
    FailureOr<KernelSource> source = emitKernel(op, options.target);
    if (failed(source))
      return failure();
    if (source->blocks > std::numeric_limits<int32_t>::max())
      return op.emitError(
          "this kernel needs more blocks than a device can launch");
    fb::KernelT &kernel = append(artifact.kernels);
    kernel.symbol = op.getName();
    kernel.blocks = source->blocks;
    kernel.threads = source->threads;
    kernel.shared_bytes = source->sharedBytes;
    kernel.awaits_producers =
        options.target == Target::Cuda && options.gpuArch >= 90;
    texts.push_back(source->text);
  }
  llvm::Error error =
      options.target == Target::Cuda
          ? compileForGpu(texts, options, artifact, module.getContext())
          : take(compileForHost(getPrelude(Target::Cpu) +
                                    llvm::join(texts, "\n"),
                                CodeCache()),
                 append(artifact.code_objects).binary);
  if (error)
    return emitError(UnknownLoc::get(module.getContext()),
                     llvm::toString(std::move(error)));
  return success();
}
