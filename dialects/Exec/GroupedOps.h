//===- GroupedOps.h - What kernels behind counted products hold -*- C++ -*-===//

#ifndef QUIPC_DIALECTS_EXEC_GROUPEDOPS_H
#define QUIPC_DIALECTS_EXEC_GROUPEDOPS_H

#include "dialects/Exec/ExecOps.h"

#define GET_OP_CLASSES
#include "dialects/Exec/GroupedOps.h.inc"

#endif // QUIPC_DIALECTS_EXEC_GROUPEDOPS_H
