#ifndef QUIPC_RUNTIME_CPU_COLLECTIVES_H
#define QUIPC_RUNTIME_CPU_COLLECTIVES_H

#include "links/Route.h"

namespace quipc::runtime::cpu {

/// Every kind is made of the caller's all-reduce. False if that fails.
bool runCollective(const Collective &collective, const Options &options,
                   size_t device);

} // namespace quipc::runtime::cpu

#endif // QUIPC_RUNTIME_CPU_COLLECTIVES_H
