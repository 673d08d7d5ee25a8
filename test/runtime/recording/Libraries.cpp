// Stands in for cuBLASLt, cuDNN and NCCL. Only NCCL computes.

#include "../Meeting.h"
#include "Objects.h"

#include <cstring>
#include <cublasLt.h>
#include <cudnn.h>
#include <map>
#include <nccl.h>
#include <thread>

using namespace quipc::recording;

namespace {

cublasStatus_t cublas(bool succeeded) {
  return succeeded ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INTERNAL_ERROR;
}

cudnnStatus_t cudnn(bool succeeded) {
  return succeeded ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_INTERNAL_ERROR;
}

ncclResult_t nccl(bool succeeded) {
  return succeeded ? ncclSuccess : ncclInternalError;
}

bool destroyed(const void *handle, Caller caller = Caller::current()) {
  destroy(handle, caller);
  return true;
}

struct CudnnHandle : Object {
  cudaStream_t stream = nullptr;
};

/// Any of cuDNN's descriptors. Only those of a run hold anything.
struct Descriptor {
  std::vector<void *> operands;
  void *workspace = nullptr;
};

struct Communicator : Object {
  quipc::test::Meeting *meeting = nullptr;
};

} // namespace

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
extern "C" {

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
  return cublas(create(handle));
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return cublas(destroyed(handle));
}
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
    cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
    cublasLtMatmulPreference_t, int most,
    cublasLtMatmulHeuristicResult_t *results, int *count) {
  use(handle);
  *count = std::min(most, static_cast<int>(faults().algorithms.size()));
  for (int index = 0; index < *count; ++index)
    results[index].algo.data[0] = faults().algorithms[index];
  return cublas(!failsNow());
}
cublasStatus_t
cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *algorithm,
                                     cublasLtMatmulAlgoConfigAttributes_t,
                                     void *number, size_t, size_t *) {
  *static_cast<int32_t *>(number) = static_cast<int32_t>(algorithm->data[0]);
  return cublas(!failsNow());
}
size_t cublasLtGetVersion() { return faults().cublasVersion; }
/// Algorithm 0 is slow. Both leave a mark in the result.
cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t, const void *, const void *a,
    cublasLtMatrixLayout_t, const void *b, cublasLtMatrixLayout_t, const void *,
    const void *c, cublasLtMatrixLayout_t, void *d, cublasLtMatrixLayout_t,
    const cublasLtMatmulAlgo_t *chosen, void *, size_t, cudaStream_t stream) {
  use(handle);
  for (const void *operand : {a, b, c, static_cast<const void *>(d)})
    useMemory(operand);
  long algorithm = tally().algorithm = chosen->data[0];
  return cublas(enqueue(stream, [=] {
    logLaunch("cublasLtMatmul " + describeAddress(b) + " " +
              describeAddress(a) + " " + describeAddress(c) + " " +
              describeAddress(d));
    *static_cast<float *>(d) = 1;
    takeTime(algorithm == 0 ? 0.1 : 0.08);
  }));
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  return cudnn(create<CudnnHandle>(handle));
}
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return cudnn(destroyed(handle));
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  use<CudnnHandle>(handle).stream = stream;
  return cudnn(!failsNow());
}
cudnnStatus_t
cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                             cudnnBackendDescriptor_t *descriptor) {
  *descriptor = new Descriptor;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t
cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete static_cast<Descriptor *>(descriptor);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t) {
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t,
                                       int64_t count, const void *values) {
  const auto *pointers = static_cast<void *const *>(values);
  if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
    static_cast<Descriptor *>(descriptor)
        ->operands.assign(pointers, pointers + count);
  else if (name == CUDNN_ATTR_VARIANT_PACK_WORKSPACE)
    static_cast<Descriptor *>(descriptor)->workspace = *pointers;
  else if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE)
    use(*pointers);
  return CUDNN_STATUS_SUCCESS;
}
/// It offers one plan, without notes.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type,
                                       int64_t, int64_t *count, void *values) {
  if (count)
    *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS;
  if (values && type == CUDNN_TYPE_INT32)
    *static_cast<int32_t *>(values) = 0;
  if (values && type == CUDNN_TYPE_INT64)
    *static_cast<int64_t *>(values) =
        name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
            ? faults().cudnnWorkspaceBytes
            : 0;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle,
                                  cudnnBackendDescriptor_t,
                                  cudnnBackendDescriptor_t pack) {
  const auto &[operands, workspace] = *static_cast<Descriptor *>(pack);
  for (void *operand : operands)
    useMemory(operand);
  if (ownerOf(workspace, faults().cudnnWorkspaceBytes) != currentGpu())
    misuse("too small a workspace");
  return cudnn(cudaMemsetAsync(operands[0], 0, sizeof(float),
                               use<CudnnHandle>(handle).stream) == cudaSuccess);
}

const char *ncclGetErrorString(ncclResult_t) { return "a planted fault"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  static std::atomic<int> made;
  *id = {};
  std::strcpy(id->internal, std::to_string(++made).c_str());
  return nccl(!failsNow());
}
ncclResult_t ncclCommInitRank(ncclComm_t *handle, int, ncclUniqueId id, int) {
  static std::mutex mutex;
  static std::map<std::string, quipc::test::Meeting> meetings;
  if (!create<Communicator>(handle))
    return ncclInternalError;
  std::scoped_lock lock(mutex);
  use<Communicator>(*handle).meeting = &meetings[id.internal];
  return ncclSuccess;
}
ncclResult_t ncclAllReduce(const void *, void *data, size_t count,
                           ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t handle, cudaStream_t stream) {
  useMemory(data);
  if (type != ncclFloat64)
    misuse("an all-reduce of another type than f64");
  auto *meeting = use<Communicator>(handle).meeting;
  if (double nothing = 0; faults().rankNeverConnects)
    return nccl(meeting->reduce({&nothing, 1}, true, std::chrono::hours(1)));
  if (cudaLaunchHostFunc(
          stream, [](void *) { ++tally().hostCalls; }, nullptr) != cudaSuccess)
    return ncclInternalError;
  return nccl(enqueue(stream, [=] {
    meeting->reduce({static_cast<double *>(data), count}, operation == ncclSum,
                    std::chrono::hours(1));
  }));
}
ncclResult_t ncclAllGather(const void *, void *, size_t, ncclDataType_t,
                           ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}
ncclResult_t ncclReduceScatter(const void *, void *, size_t, ncclDataType_t,
                               ncclRedOp_t, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *state) {
  return *state = ncclSuccess;
}
ncclResult_t ncclCommRevoke(ncclComm_t handle, int) {
  use<Communicator>(handle).meeting->end();
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return nccl(destroyed(handle));
}
ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return nccl(destroyed(handle));
}

} // extern "C"
// NOLINTEND(readability-identifier-naming)
