#ifndef QUIPC_RUNTIME_CPU_MATMUL_H
#define QUIPC_RUNTIME_CPU_MATMUL_H

#include "core/Backend.h"

namespace quipc::runtime::cpu {

void runMatmul(const Image &image, const fb::MatmulT &matmul);

} // namespace quipc::runtime::cpu

#endif // QUIPC_RUNTIME_CPU_MATMUL_H
