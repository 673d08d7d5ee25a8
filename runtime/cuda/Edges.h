// A graph's edges. These are the calls in which CUDA 12 and 13 differ.

#ifndef QUIPC_RUNTIME_CUDA_EDGES_H
#define QUIPC_RUNTIME_CUDA_EDGES_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

using Nodes = std::vector<cudaGraphNode_t>;

/// Whether the driver has edges that let a kernel start early.
bool hasEdgeData();

/// What is captured next waits for these nodes alone.
void setCaptureEnds(cudaStream_t stream, Nodes ends);
Nodes getCaptureEnds(cudaStream_t stream);

Nodes listDependencies(cudaGraphNode_t node);
Nodes listDependents(cudaGraphNode_t node);
void addEdge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_EDGES_H
