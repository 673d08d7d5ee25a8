//===- PaddedHead.h - Logits in whole vectors -------------------*- C++ -*-===//

#ifndef QUIPC_LIB_TRANSFORMS_PADDEDHEAD_H
#define QUIPC_LIB_TRANSFORMS_PADDEDHEAD_H

#include "dialects/Quip/QuipOps.h"

namespace quipc {

/// Gives the product, and what is computed from it by row, `width` columns. The
/// new ones reach no result and no gradient.
void padHead(quip::MatmulOp product, int64_t width);

} // namespace quipc

#endif // QUIPC_LIB_TRANSFORMS_PADDEDHEAD_H
