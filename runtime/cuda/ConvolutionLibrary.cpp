#include "cuda/ConvolutionLibrary.h"

#include "quipc/Format/Layout.h"

#include <algorithm>

namespace quipc::runtime::cuda {
namespace {

constexpr const char *describing = "describe this convolution";
constexpr int mostCandidates = 16;

using Tensor = Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor>;
using Filter = Owned<cudnnFilterDescriptor_t, cudnnDestroyFilterDescriptor>;
using Window =
    Owned<cudnnConvolutionDescriptor_t, cudnnDestroyConvolutionDescriptor>;

template <typename Descriptor>
Descriptor create(auto function) {
  typename Descriptor::pointer created = nullptr;
  checkCudnn(function(&created), describing);
  return Descriptor(created);
}

cudnnDataType_t cudnnType(fb::DType dtype) {
  switch (dtype) {
  case fb::DType::F16:
    return CUDNN_DATA_HALF;
  case fb::DType::BF16:
    return CUDNN_DATA_BFLOAT16;
  case fb::DType::F64:
    return CUDNN_DATA_DOUBLE;
  default:
    return CUDNN_DATA_FLOAT;
  }
}

Tensor describeTensor(const fb::ViewT &view) {
  auto tensor = create<Tensor>(cudnnCreateTensorDescriptor);
  checkCudnn(cudnnSetTensor4dDescriptor(
                 tensor.get(), CUDNN_TENSOR_NHWC, cudnnType(view.dtype),
                 view.shape[0], view.shape[3], view.shape[1], view.shape[2]),
             describing);
  return tensor;
}

Filter describeFilter(const fb::ViewT &view) {
  auto filter = create<Filter>(cudnnCreateFilterDescriptor);
  checkCudnn(cudnnSetFilter4dDescriptor(
                 filter.get(), cudnnType(view.dtype), CUDNN_TENSOR_NHWC,
                 view.shape[0], view.shape[3], view.shape[1], view.shape[2]),
             describing);
  return filter;
}

Window describeWindow(const fb::ConvolutionT &convolution) {
  auto window = create<Window>(cudnnCreateConvolutionDescriptor);
  bool isF64 = convolution.input->dtype == fb::DType::F64;
  checkCudnn(cudnnSetConvolution2dDescriptor(
                 window.get(), convolution.padding[0], convolution.padding[1],
                 convolution.stride[0], convolution.stride[1],
                 convolution.dilation[0], convolution.dilation[1],
                 CUDNN_CROSS_CORRELATION,
                 isF64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT),
             describing);
  checkCudnn(cudnnSetConvolutionGroupCount(window.get(), convolution.groups),
             describing);
  // The default would round f32 to TF32.
  checkCudnn(cudnnSetConvolutionMathType(
                 window.get(), fb::elementBytes(convolution.input->dtype) == 2
                                   ? CUDNN_TENSOR_OP_MATH
                                   : CUDNN_FMA_MATH),
             describing);
  return window;
}

// The other algorithms, FFT and Winograd, lose precision.
bool sumsProducts(cudnnConvolutionFwdAlgo_t algorithm) {
  return algorithm <= CUDNN_CONVOLUTION_FWD_ALGO_DIRECT;
}
bool sumsProducts(cudnnConvolutionBwdDataAlgo_t algorithm) {
  return algorithm <= CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
}
bool sumsProducts(cudnnConvolutionBwdFilterAlgo_t algorithm) {
  return algorithm <= CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 ||
         algorithm == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3;
}

std::vector<int64_t> keyOf(const fb::ConvolutionT &convolution,
                           bool deterministic) {
  std::vector<int64_t> key{static_cast<int64_t>(convolution.computed),
                           static_cast<int64_t>(convolution.input->dtype),
                           static_cast<int64_t>(convolution.workspace->bytes()),
                           convolution.groups, deterministic};
  for (const std::vector<int64_t> &values :
       {convolution.input->shape, convolution.filter->shape, convolution.stride,
        convolution.padding, convolution.dilation})
    key.insert(key.end(), values.begin(), values.end());
  return key;
}

struct Addresses {
  void *input, *filter, *output, *workspace;
};

} // namespace

class ConvolutionLibrary::Plan {
public:
  Plan(cudnnHandle_t handle, const fb::ConvolutionT &convolution,
       bool deterministic)
      : computed(convolution.computed),
        isF64(convolution.input->dtype == fb::DType::F64),
        deterministic(deterministic), reserved(convolution.workspace->bytes()),
        input(describeTensor(*convolution.input)),
        output(describeTensor(*convolution.output)),
        filter(describeFilter(*convolution.filter)),
        window(describeWindow(convolution)) {
    if (computed == fb::Computed::Output)
      choose<cudnnConvolutionFwdAlgoPerf_t>(
          cudnnGetConvolutionForwardAlgorithm_v7,
          cudnnGetConvolutionForwardWorkspaceSize, handle, input.get(),
          filter.get(), window.get(), output.get());
    else if (computed == fb::Computed::Input)
      choose<cudnnConvolutionBwdDataAlgoPerf_t>(
          cudnnGetConvolutionBackwardDataAlgorithm_v7,
          cudnnGetConvolutionBackwardDataWorkspaceSize, handle, filter.get(),
          output.get(), window.get(), input.get());
    else
      choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
          cudnnGetConvolutionBackwardFilterAlgorithm_v7,
          cudnnGetConvolutionBackwardFilterWorkspaceSize, handle, input.get(),
          output.get(), window.get(), filter.get());
  }

  void enqueue(cudnnHandle_t handle, const Addresses &addresses) const {
    checkCudnn(isF64 ? enqueueAs<double>(handle, addresses)
                     : enqueueAs<float>(handle, addresses),
               "run this convolution");
  }

private:
  /// Takes the best-ranked algorithm that is precise and fits.
  template <typename Candidate>
  void choose(auto rank, auto sizeWorkspace, auto... problem) {
    std::vector<Candidate> candidates(mostCandidates);
    int found = 0;
    checkCudnn(rank(problem..., mostCandidates, &found, candidates.data()),
               "find an algorithm for this convolution");
    candidates.resize(found);
    size_t leastNeeded = SIZE_MAX;
    for (const Candidate &candidate : candidates) {
      size_t needed = 0;
      if (candidate.status != CUDNN_STATUS_SUCCESS ||
          !sumsProducts(candidate.algo) ||
          (deterministic && candidate.determinism != CUDNN_DETERMINISTIC) ||
          sizeWorkspace(problem..., candidate.algo, &needed) !=
              CUDNN_STATUS_SUCCESS)
        continue;
      algorithm = candidate.algo;
      if (needed <= reserved)
        return;
      leastNeeded = std::min(leastNeeded, needed);
    }
    if (leastNeeded == SIZE_MAX)
      throw Error(QUIPC_DEVICE_ERROR, "cuDNN has no ",
                  deterministic ? "deterministic " : "", "algorithm for this ",
                  isF64 ? "F64 " : "", "convolution");
    throw Error(QUIPC_DEVICE_ERROR, "cuDNN needs ", leastNeeded,
                " bytes of workspace for this convolution, and the artifact "
                "reserves ",
                reserved);
  }

  template <typename Scale>
  cudnnStatus_t enqueueAs(cudnnHandle_t handle, const Addresses &at) const {
    Scale one = 1, zero = 0;
    if (computed == fb::Computed::Output)
      return cudnnConvolutionForward(
          handle, &one, input.get(), at.input, filter.get(), at.filter,
          window.get(), static_cast<cudnnConvolutionFwdAlgo_t>(algorithm),
          at.workspace, reserved, &zero, output.get(), at.output);
    if (computed == fb::Computed::Input)
      return cudnnConvolutionBackwardData(
          handle, &one, filter.get(), at.filter, output.get(), at.output,
          window.get(), static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm),
          at.workspace, reserved, &zero, input.get(), at.input);
    return cudnnConvolutionBackwardFilter(
        handle, &one, input.get(), at.input, output.get(), at.output,
        window.get(), static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm),
        at.workspace, reserved, &zero, filter.get(), at.filter);
  }

  fb::Computed computed;
  bool isF64, deterministic;
  size_t reserved;
  Tensor input, output;
  Filter filter;
  Window window;
  int algorithm = 0;
};

Enqueue ConvolutionLibrary::prepare(const Image &image,
                                    const fb::ConvolutionT &convolution) {
  bool deterministic = image.artifact->deterministic;
  std::shared_ptr<const Plan> &plan = plans[keyOf(convolution, deterministic)];
  if (!plan)
    plan = std::make_shared<Plan>(cudnn.start(), convolution, deterministic);
  Addresses addresses{image.address(*convolution.input),
                      image.address(*convolution.filter),
                      image.address(*convolution.output),
                      image.address(*convolution.workspace)};
  return [this, plan, addresses](cudaStream_t stream) {
    plan->enqueue(cudnn.on(stream), addresses);
  };
}

} // namespace quipc::runtime::cuda
