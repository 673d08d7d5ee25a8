//===- Composites.h - The row statistics of composite ops -------*- C++ -*-===//
//
// A composite's decomposition and its derivative rule both build their
// statistics here. They come out identical, so CSE keeps one copy, which
// backward then reuses.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_TRANSFORMS_COMPOSITES_H
#define QUIPC_TRANSFORMS_COMPOSITES_H

#include "dialects/Quip/TensorBuilder.h"

namespace quipc {

mlir::Value buildSoftmax(quip::TensorBuilder &builder, mlir::Value input);
mlir::Value buildLogSoftmax(quip::TensorBuilder &builder, mlir::Value input);

/// 1 / sqrt(variance + epsilon) of each row.
mlir::Value buildInverseDeviation(quip::TensorBuilder &builder,
                                  quip::NormalizeOp op);

/// True at each row's label.
mlir::Value buildLabelMask(quip::TensorBuilder &builder,
                           quip::CrossEntropyOp op);

} // namespace quipc

#endif // QUIPC_TRANSFORMS_COMPOSITES_H
