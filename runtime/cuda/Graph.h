#ifndef QUIPC_RUNTIME_CUDA_GRAPH_H
#define QUIPC_RUNTIME_CUDA_GRAPH_H

#include "cuda/Support.h"

namespace quipc::runtime::cuda {

using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

/// Captures a program on an idle stream, with its own edges and no others, then
/// instantiates and uploads it. Every command is prepared before the capture
/// begins, and none is run.
GraphExec
buildGraph(const fb::ProgramT &program, cudaStream_t stream,
           const std::function<Enqueue(const fb::OperationUnion &)> &prepare);

} // namespace quipc::runtime::cuda

#endif // QUIPC_RUNTIME_CUDA_GRAPH_H
