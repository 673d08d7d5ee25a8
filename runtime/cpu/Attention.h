#ifndef QUIPC_RUNTIME_CPU_ATTENTION_H
#define QUIPC_RUNTIME_CPU_ATTENTION_H

#include "core/Backend.h"

namespace quipc::runtime::cpu {

void runAttention(const Image &image, const fb::AttentionT &attention);

} // namespace quipc::runtime::cpu

#endif // QUIPC_RUNTIME_CPU_ATTENTION_H
