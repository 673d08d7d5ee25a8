//===- Pieces.h - Concatenations whose pieces share work --------*- C++ -*-===//
//
// The gradient of a gated activation joins two pieces that are computed from
// the same values. A kernel that walked over the joined tensor would compute
// those twice, so it walks over one piece, and stores both.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_FUSION_PIECES_H
#define QUIPC_LIB_FUSION_PIECES_H

#include "dialects/Quip/QuipOps.h"

namespace quipc {

/// Whether `op` is a concat whose kernel walks over one piece.
inline bool isByPiece(mlir::Operation *op) {
  auto concat = llvm::dyn_cast_or_null<quip::ConcatOp>(op);
  return concat && concat.getByPiece();
}

/// Moves such concats past the elementwise ops and column reductions that read
/// them, and marks them.
void joinPiecesLate(mlir::func::FuncOp function);

} // namespace quipc

#endif // QUIPC_LIB_FUSION_PIECES_H
