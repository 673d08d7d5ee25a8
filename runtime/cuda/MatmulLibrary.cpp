// cuBLASLt is column-major, so it is asked for the transposed result:
// its A is the transposed rhs, and its B the transposed lhs.

#include "cuda/MatmulLibrary.h"

#include "cuda/Kernels.h"
#include "cuda/Tuning.h"
#include "quipc/Format/Layout.h"
#include "quipc/Target/Libraries.h"

#include <algorithm>
#include <compare>
#include <cublasLt.h>
#include <map>

namespace quipc::runtime::cuda {
namespace {

constexpr int mostCandidates = 8;
/// How far to look where the best-ranked algorithms are faulty.
constexpr int mostRanked = 128;
/// Below this many multiply-adds, a launch's own cost hides any difference.
constexpr double leastTunedWork = 1 << 22;
/// A product is repeated until it has done about this many, within limits.
constexpr double timedWork = 1L << 36, mostRepeats = 8;
/// Tensor cores keep about 14 bits of a sum of 8-bit products. A deeper one is
/// moved to f32 as it goes.
constexpr int64_t deepestFastSum = 16384;

using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

void checkCublas(cublasStatus_t status, const char *action) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(status == CUBLAS_STATUS_ALLOC_FAILED ? QUIPC_OUT_OF_MEMORY
                                                     : QUIPC_DEVICE_ERROR,
                "cuBLASLt cannot ", action, ": ",
                cublasLtGetStatusString(status));
}

template <typename Setter, typename Handle, typename Attribute, typename Value>
void set(Setter setter, const Handle &handle, Attribute attribute,
         Value value) {
  checkCublas(setter(handle.get(), attribute, static_cast<const void *>(&value),
                     sizeof(Value)),
              "describe a product");
}

cudaDataType cudaType(fb::DType dtype) {
  switch (dtype) {
  case fb::DType::E4M3:
    return CUDA_R_8F_E4M3;
  case fb::DType::F16:
    return CUDA_R_16F;
  case fb::DType::BF16:
    return CUDA_R_16BF;
  case fb::DType::F64:
    return CUDA_R_64F;
  default:
    return CUDA_R_32F;
  }
}

/// A column-major matrix as it lies in memory.
struct Operand {
  fb::DType dtype;
  int64_t rows, columns, leadingDimension, batchStride;
  bool transposed;
  uint32_t alignment;

  auto operator<=>(const Operand &) const = default;
};

enum class Addend : uint8_t { None, Row, Dense };

struct Problem {
  Operand a, b, d;
  int32_t batches;
  Addend addend;
  uint64_t workspaceBytes;
  bool deterministic;

  auto operator<=>(const Problem &) const = default;
};

double workOf(const Problem &problem) {
  return static_cast<double>(problem.a.rows * problem.a.columns) *
         static_cast<double>(problem.d.columns * problem.batches);
}

std::string describe(const Problem &problem) {
  std::string text =
      fb::concat(problem.batches, " ", static_cast<int>(problem.addend), " ",
                 problem.workspaceBytes);
  for (const Operand &operand : {problem.a, problem.b, problem.d})
    text +=
        fb::concat(" ", fb::EnumNameDType(operand.dtype),
                   fb::listText({operand.rows, operand.columns,
                                 operand.leadingDimension, operand.batchStride,
                                 operand.transposed, operand.alignment}));
  return text;
}

uint32_t alignmentOf(const Image &image, const fb::ViewT &view) {
  uintptr_t bits =
      reinterpret_cast<uintptr_t>(image.address(view)) | fb::segmentAlignment;
  if (view.shape[0] > 1)
    bits |= view.strides[0] * fb::elementBytes(view.dtype);
  return bits & -bits;
}

Operand describeOperand(const Image &image, const fb::ViewT &view) {
  auto [rowMajor, leadingDimension] = fb::matrixLayout(view);
  return {view.dtype,
          view.shape[rowMajor ? 2 : 1],
          view.shape[rowMajor ? 1 : 2],
          leadingDimension,
          view.shape[0] > 1 ? view.strides[0] : 0,
          !rowMajor,
          alignmentOf(image, view)};
}

Problem describeProblem(const Image &image, const fb::MatmulT &matmul) {
  Problem problem{describeOperand(image, *matmul.rhs),
                  describeOperand(image, *matmul.lhs),
                  describeOperand(image, *matmul.result),
                  static_cast<int32_t>(matmul.result->shape[0]),
                  Addend::None,
                  matmul.workspace->bytes(),
                  image.artifact->deterministic};
  if (matmul.addend) {
    problem.addend = fb::isDense(*matmul.addend) ? Addend::Dense : Addend::Row;
    problem.d.alignment =
        std::min(problem.d.alignment, alignmentOf(image, *matmul.addend));
  }
  return problem;
}

Layout createLayout(const Operand &operand, int32_t batches) {
  cublasLtMatrixLayout_t created = nullptr;
  checkCublas(cublasLtMatrixLayoutCreate(&created, cudaType(operand.dtype),
                                         operand.rows, operand.columns,
                                         operand.leadingDimension),
              "describe a matrix");
  Layout layout(created);
  set(cublasLtMatrixLayoutSetAttribute, layout,
      CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
  set(cublasLtMatrixLayoutSetAttribute, layout,
      CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batchStride);
  return layout;
}

int32_t identify(const cublasLtMatmulAlgo_t &algorithm) {
  int32_t number = 0;
  size_t written = 0;
  checkCublas(
      cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_ID,
                                           &number, sizeof number, &written),
      "name an algorithm");
  return number;
}

struct Addresses {
  void *a, *b, *addend, *d, *workspace, *aScale, *bScale;
};

class Plan {
public:
  /// `sms` is the number of multiprocessors to aim for, or 0 for all.
  Plan(cublasLtHandle_t handle, const Problem &problem,
       const Addresses &addresses, int32_t sms,
       const target::Generation &generation)
      : handle(handle), problem(problem),
        a(createLayout(problem.a, problem.batches)),
        b(createLayout(problem.b, problem.batches)),
        d(createLayout(problem.d, problem.batches)) {
    cublasLtMatmulDesc_t created = nullptr;
    checkCublas(cublasLtMatmulDescCreate(
                    &created, isF64() ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                    isF64() ? CUDA_R_64F : CUDA_R_32F),
                "describe a product");
    operation.reset(created);
    setAttribute(CUBLASLT_MATMUL_DESC_TRANSA,
                 problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    setAttribute(CUBLASLT_MATMUL_DESC_TRANSB,
                 problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (problem.addend == Addend::Row)
      setAttribute(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (isFp8())
      setAttribute(CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                   int8_t{problem.a.rows <= deepestFastSum});
    setPointers(addresses);
    setAttribute(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sms);
    findCandidates(generation);
  }

  /// Overwrites the result.
  void tune(const std::string &key, const Addresses &addresses,
            cudaStream_t setupStream) {
    auto repeats = static_cast<int>(
        std::clamp(timedWork / workOf(problem), 1.0, mostRepeats));
    chosen = chooseFastest(key, candidates.size(), repeats, setupStream,
                           [&](size_t candidate, cudaStream_t stream) {
                             chosen = candidate;
                             enqueue(addresses, stream);
                           });
  }

  void enqueue(const Addresses &addresses, cudaStream_t stream) {
    setPointers(addresses);
    if (isF64())
      enqueueAs<double>(addresses, stream);
    else
      enqueueAs<float>(addresses, stream);
  }

private:
  bool isF64() const { return problem.d.dtype == fb::DType::F64; }
  bool isFp8() const { return problem.a.dtype == fb::DType::E4M3; }

  void setPointers(const Addresses &addresses) {
    if (problem.addend == Addend::Row)
      setAttribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER, addresses.addend);
    if (isFp8()) {
      setAttribute(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, addresses.aScale);
      setAttribute(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, addresses.bScale);
    }
  }

  void setAttribute(cublasLtMatmulDescAttributes_t attribute, auto value) {
    set(cublasLtMatmulDescSetAttribute, operation, attribute, value);
  }

  void findCandidates(const target::Generation &generation) {
    cublasLtMatmulPreference_t created = nullptr;
    checkCublas(cublasLtMatmulPreferenceCreate(&created), "describe a product");
    Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>
        preference(created);
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute,
                      auto value) {
      set(cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem.workspaceBytes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.a.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.b.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.d.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.d.alignment);
    // The other split-K schemes sum in the result's type, one of them in place.
    if (problem.deterministic || fb::elementBytes(problem.d.dtype) == 2)
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
             CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);

    auto isFaulty = [&](const cublasLtMatmulHeuristicResult_t &candidate) {
      return target::isFaultyAlgorithm(generation, cublasLtGetVersion(),
                                       identify(candidate.algo));
    };
    rank(preference.get(), mostCandidates);
    if (std::ranges::none_of(candidates, isFaulty))
      return;
    rank(preference.get(), mostRanked);
    std::erase_if(candidates, isFaulty);
    if (candidates.empty())
      throw Error(QUIPC_DEVICE_ERROR, "on this card, cuBLAS before ",
                  target::kFirstSoundCublas,
                  " can compute this product only with an algorithm that may "
                  "be wrong while another "
                  "kernel runs: install a later nvidia-cublas, or a PyTorch "
                  "that brings one");
    candidates.resize(std::min<size_t>(candidates.size(), mostCandidates));
  }

  void rank(cublasLtMatmulPreference_t preference, int most) {
    candidates.resize(most);
    int found = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle, operation.get(), a.get(), b.get(), d.get(), d.get(), preference,
        most, candidates.data(), &found);
    checkCublas(status == CUBLAS_STATUS_SUCCESS && found == 0
                    ? CUBLAS_STATUS_NOT_SUPPORTED
                    : status,
                "find an algorithm for this product");
    candidates.resize(found);
  }

  template <typename Scale>
  void enqueueAs(const Addresses &addresses, cudaStream_t stream) const {
    bool accumulates = problem.addend == Addend::Dense;
    Scale alpha = 1, beta = accumulates ? 1 : 0;
    checkCublas(cublasLtMatmul(handle, operation.get(), &alpha, addresses.a,
                               a.get(), addresses.b, b.get(), &beta,
                               accumulates ? addresses.addend : addresses.d,
                               d.get(), addresses.d, d.get(),
                               &candidates[chosen].algo, addresses.workspace,
                               problem.workspaceBytes, stream),
                "run this product");
  }

  cublasLtHandle_t handle;
  Problem problem;
  Layout a, b, d;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
  /// In the order in which cuBLASLt ranks them.
  std::vector<cublasLtMatmulHeuristicResult_t> candidates;
  size_t chosen = 0;
};

/// Where a product may put its result while it is timed; null if there is no
/// room.
std::byte *findScratchResult(const Image &image, size_t device,
                             const fb::MatmulT &matmul) {
  const fb::Region &result = *matmul.result->region,
                   &workspace = *matmul.workspace;
  if (image.artifact->segments[result.segment()]->kind ==
      fb::SegmentKind::Arena)
    return image.address(result);
  std::span arena = image.segment(fb::SegmentKind::Arena, device);
  size_t start = workspace.bytes() == 0 || result.bytes() <= workspace.offset()
                     ? 0
                     : fb::alignUp(workspace.offset() + workspace.bytes());
  return start + result.bytes() <= arena.size() ? &arena[start] : nullptr;
}

} // namespace

struct MatmulLibrary::State {
  int device, spareSms;
  cudaStream_t setupStream;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle{};
  int sms = 0;
  const target::Generation *generation = nullptr;
  std::string setting{};
  std::map<Problem, Plan> plans{};

  void start() {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "query cuda:", device);
    generation = &generationOf(device);
    int all = properties.multiProcessorCount;
    sms = spareSms == 0 ? 0 : std::max(all - spareSms, all / 2);
    setting = fb::concat("cuBLASLt ", cublasLtGetVersion(), " ",
                         properties.name, " ", all, " ", sms, " ");
    cublasLtHandle_t created = nullptr;
    checkCublas(cublasLtCreate(&created), "start");
    handle.reset(created);
  }
};

MatmulLibrary::MatmulLibrary(int device, int spareSms, cudaStream_t setupStream)
    : state(new State{device, spareSms, setupStream}) {}
MatmulLibrary::~MatmulLibrary() = default;

const std::string &MatmulLibrary::describeSetting() {
  if (!state->handle)
    state->start();
  return state->setting;
}

Enqueue MatmulLibrary::prepare(const Image &image, size_t device,
                               const fb::MatmulT &matmul) {
  if (!state->handle)
    state->start();
  if (unsigned capability = capabilityOf(state->device);
      matmul.lhs->dtype == fb::DType::E4M3 &&
      capability < target::kLeastFp8Capability)
    throw Error(QUIPC_DEVICE_ERROR, "cuda:", state->device, " is sm_",
                capability, ", which has no FP8: compile the step in bf16");
  Problem problem = describeProblem(image, matmul);
  auto addressOf = [&](const std::unique_ptr<fb::ViewT> &view) {
    return view ? image.address(*view) : nullptr;
  };
  Addresses addresses{addressOf(matmul.rhs),
                      addressOf(matmul.lhs),
                      addressOf(matmul.addend),
                      addressOf(matmul.result),
                      problem.workspaceBytes ? image.address(*matmul.workspace)
                                             : nullptr,
                      addressOf(matmul.rhs_scales),
                      addressOf(matmul.lhs_scales)};
  auto [entry, isNew] =
      state->plans.try_emplace(problem, state->handle.get(), problem, addresses,
                               state->sms, *state->generation);
  Plan &plan = entry->second;
  if (isNew && !problem.deterministic && workOf(problem) >= leastTunedWork) {
    Addresses trial = addresses;
    trial.d = findScratchResult(image, device, matmul);
    // An update in place is timed as one.
    if (addresses.addend == addresses.d)
      trial.addend = trial.d;
    if (trial.d)
      plan.tune(state->setting + describe(problem), trial, state->setupStream);
  }
  return [&plan, addresses](cudaStream_t stream) {
    plan.enqueue(addresses, stream);
  };
}

} // namespace quipc::runtime::cuda
