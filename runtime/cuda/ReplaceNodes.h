#ifndef QUIPC_RUNTIME_CUDA_REPLACENODES_H
#define QUIPC_RUNTIME_CUDA_REPLACENODES_H

#include "cuda/Gpu.h"
#include "cuda/Graph.h"

namespace quipc::runtime::cuda {

using HostCalls = std::vector<cudaHostNodeParams>;

/// Kernels follow each other by themselves, but any other node stops its
/// hardware queue until its turn has come. That takes microseconds, and where
/// stages share a GPU it may hold up the very stage that the node is waiting
/// for. So the libraries' memsets become kernels, and on a shared GPU NCCL's
/// event and host nodes are taken out. Returns what the host nodes did, to be
/// called after each launch.
HostCalls replaceBlockingNodes(cudaGraph_t graph,
                               const std::vector<Task> &tasks,
                               const std::vector<Nodes> &ends, Gpu &gpu);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_REPLACENODES_H
