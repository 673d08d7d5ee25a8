//===- ArtifactKernels.cpp - Compiles an artifact's kernels ---------------===//

#include "ArtifactParts.h"
#include "SharedKernels.h"
#include "mlir/IR/Threading.h"
#include "quipc/Codegen/Toolchain.h"
#include "quipc/Support/Epilogue.h"

using namespace mlir;
using namespace quipc;

template <typename Bytes>
static llvm::Error take(llvm::Expected<std::string> code, Bytes &bytes) {
  if (code)
    bytes.assign(code->begin(), code->end());
  return code.takeError();
}

namespace {
/// The whole text of one code object.
struct GpuProgram {
  std::string text, architecture;
  bool hasPtx;
};
} // namespace

/// One code object per kernel, so that they compile side by side and are cached
/// apart.
static llvm::Error compileForGpu(ArrayRef<GpuProgram> programs,
                                 const CompileOptions &options,
                                 fb::ArtifactT &artifact,
                                 MLIRContext *context) {
  llvm::Expected<Nvrtc> nvrtc = Nvrtc::load(options.nvrtcPath);
  if (!nvrtc)
    return nvrtc.takeError();
  CodeCache cache;
  std::string portable = "compute_" + std::to_string(target::kLeastCapability);
  while (artifact.code_objects.size() < programs.size())
    append(artifact.code_objects);

  std::vector<std::string> problems(programs.size());
  LogicalResult result =
      failableParallelForEachN(context, 0, programs.size(), [&](size_t number) {
        const auto &[text, architecture, hasPtx] = programs[number];
        fb::CodeObjectT &code = *artifact.code_objects[number];
        llvm::Error error =
            take(nvrtc->compile(text, architecture, cache), code.binary);
        if (!error && hasPtx)
          error = take(nvrtc->compile(text, portable, cache), code.ptx);
        problems[number] = llvm::toString(std::move(error));
        return success(problems[number].empty());
      });
  // Threads fail for the same reason, so one of them speaks for all.
  return succeeded(result)
             ? llvm::Error::success()
             : llvm::createStringError(*llvm::max_element(problems));
}

static LogicalResult addEpilogue(qexec::KernelOp op, fb::KernelT &kernel,
                                 SmallVectorImpl<GpuProgram> &programs) {
  std::optional<Epilogue> product = Epilogue::of(op);
  if (!product)
    return success();
  kernel.epilogue = std::make_unique<fb::EpilogueT>();
  fb::EpilogueT &epilogue = *kernel.epilogue;
  epilogue.symbol = "joined_" + kernel.symbol;
  epilogue.code_object = programs.size();
  epilogue.dtype = product->isBf16 ? fb::DType::BF16 : fb::DType::F16;
  epilogue.rows = product->rows;
  epilogue.columns = product->columns;
  epilogue.rhs_along_depth = product->hasRhsAlongDepth;
  epilogue.inputs = llvm::count_if(op.getMemrefs(), [](Value memref) {
    return llvm::all_of(memref.getUsers(), llvm::IsaPred<qexec::LoadOp>);
  });
  FailureOr<std::string> text = emitJoinedProgram(op, epilogue.symbol);
  if (failed(text))
    return failure();
  programs.push_back(
      {std::move(*text), std::string(target::kOwnKernelsArchitecture), false});
  return success();
}

LogicalResult quipc::addKernels(ModuleOp module, const CompileOptions &options,
                                fb::ArtifactT &artifact) {
  SmallVector<GpuProgram> programs;
  std::string hostText = getPrelude(Target::Cpu);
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
    if (options.target == Target::Cpu) {
      hostText += source->text;
      continue;
    }
    kernel.awaits_producers = options.card.getGeneration().startsEarly;
    kernel.code_object = programs.size();
    programs.push_back({getPrelude(Target::Cuda) + source->text,
                        "sm_" + std::to_string(options.card.capability),
                        options.includesPtx});
    if (failed(addEpilogue(op, kernel, programs)))
      return failure();
  }
  llvm::Error error =
      options.target == Target::Cuda
          ? compileForGpu(programs, options, artifact, module.getContext())
          : take(compileForHost(hostText, CodeCache()),
                 append(artifact.code_objects).binary);
  if (error)
    return emitError(UnknownLoc::get(module.getContext()),
                     llvm::toString(std::move(error)));
  return success();
}
