#ifndef QUIPC_RUNTIME_CPU_CONVOLUTION_H
#define QUIPC_RUNTIME_CPU_CONVOLUTION_H

#include "core/Backend.h"

namespace quipc::runtime::cpu {

void runConvolution(const Image &image, const fb::ConvolutionT &convolution);

} // namespace quipc::runtime::cpu

#endif // QUIPC_RUNTIME_CPU_CONVOLUTION_H
