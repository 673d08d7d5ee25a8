//===- Pieces.h - Concatenations whose pieces share work --------*- C++ -*-===//
//
// The gradient of a gated activation joins two pieces that are computed from
// the same values. A kernel that walked over the joined tensor would compute
// those twice, so it walks over one piece, and stores both.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_LIB_FUSION_PIECES_H
#define QUIPC_LIB_FUSION_PIECES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace quipc {

/// On a concat that is a root, and whose kernel walks over one piece.
inline constexpr llvm::StringLiteral kByPieceAttr = "quip.by_piece";

/// Moves such concats past the elementwise ops and column reductions that read
/// them, and marks them.
void joinPiecesLate(mlir::func::FuncOp function);

} // namespace quipc

#endif // QUIPC_LIB_FUSION_PIECES_H
