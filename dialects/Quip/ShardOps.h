//===- ShardOps.h - Between tensors and the ranks' shards -------*- C++ -*-===//

#ifndef QUIPC_DIALECTS_QUIP_SHARDOPS_H
#define QUIPC_DIALECTS_QUIP_SHARDOPS_H

#include "dialects/Quip/QuipOps.h"

#define GET_OP_CLASSES
#include "dialects/Quip/ShardOps.h.inc"

#endif // QUIPC_DIALECTS_QUIP_SHARDOPS_H
