//===- SortOps.h - Sorting by keys ------------------------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_SORTOPS_H
#define QUIPC_DIALECTS_QUIP_SORTOPS_H

#include "dialects/Quip/QuipOps.h"

#define GET_OP_CLASSES
#include "dialects/Quip/SortOps.h.inc"

#endif // QUIPC_DIALECTS_QUIP_SORTOPS_H
