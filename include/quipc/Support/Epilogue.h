//===- Epilogue.h - Kernels that can run inside a product -------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_EPILOGUE_H
#define QUIPC_SUPPORT_EPILOGUE_H

#include "mlir/IR/Operation.h"

namespace quipc {

/// On a launch: the number of products just before it that it can join.
inline constexpr llvm::StringLiteral kJoinsAttr = "qexec.joins";

/// The product that a kernel has a second form for, as the artifact's Epilogue
/// describes.
struct Epilogue {
  static constexpr llvm::StringLiteral kAttr = "qexec.epilogue";

  static std::optional<Epilogue> of(mlir::Operation *kernel) {
    auto numbers = kernel->getAttrOfType<mlir::DenseI64ArrayAttr>(kAttr);
    if (!numbers)
      return std::nullopt;
    return Epilogue{numbers[0], numbers[1], numbers[2], numbers[3] != 0,
                    numbers[4] != 0};
  }

  void attachTo(mlir::Operation *kernel) const {
    kernel->setAttr(kAttr,
                    mlir::DenseI64ArrayAttr::get(
                        kernel->getContext(),
                        {rows, columns, pieces, hasRhsAlongDepth, isBf16}));
  }

  bool operator==(const Epilogue &) const = default;

  int64_t rows, columns, pieces;
  bool hasRhsAlongDepth, isBf16;
};

} // namespace quipc

#endif // QUIPC_SUPPORT_EPILOGUE_H
