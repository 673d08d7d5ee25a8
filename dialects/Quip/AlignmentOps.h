//===- AlignmentOps.h - The table of a CTC loss -----------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_ALIGNMENTOPS_H
#define QUIPC_DIALECTS_QUIP_ALIGNMENTOPS_H

#include "dialects/Quip/QuipOps.h"

#define GET_OP_CLASSES
#include "dialects/Quip/AlignmentOps.h.inc"

#endif // QUIPC_DIALECTS_QUIP_ALIGNMENTOPS_H
