//===- QuantOps.h - What kernels of quantized layers hold -------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_EXEC_QUANTOPS_H
#define QUIPC_DIALECTS_EXEC_QUANTOPS_H

#include "dialects/Exec/ExecOps.h"

#define GET_OP_CLASSES
#include "dialects/Exec/QuantOps.h.inc"

#endif // QUIPC_DIALECTS_EXEC_QUANTOPS_H
