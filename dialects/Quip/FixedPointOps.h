//===- FixedPointOps.h - Products of whole numbers --------------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_FIXEDPOINTOPS_H
#define QUIPC_DIALECTS_QUIP_FIXEDPOINTOPS_H

#include "dialects/Quip/QuipOps.h"

#define GET_OP_CLASSES
#include "dialects/Quip/FixedPointOps.h.inc"

#endif // QUIPC_DIALECTS_QUIP_FIXEDPOINTOPS_H
