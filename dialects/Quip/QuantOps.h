//===- QuantOps.h - The quip ops of quantized layers ------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_QUANTOPS_H
#define QUIPC_DIALECTS_QUIP_QUANTOPS_H

#include "dialects/Quip/QuipOps.h"

#define GET_OP_CLASSES
#include "dialects/Quip/QuantOps.h.inc"

#endif // QUIPC_DIALECTS_QUIP_QUANTOPS_H
