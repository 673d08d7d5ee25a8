//===- Names.h - The names of functions and programs ------------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_NAMES_H
#define QUIPC_SUPPORT_NAMES_H

#include "llvm/ADT/StringRef.h"

namespace quipc {

/// The imported functions. They take no arguments, and end by writing the Loss
/// state.
inline constexpr llvm::StringLiteral kTrainFunction = "train";
inline constexpr llvm::StringLiteral kEvalFunction = "eval";

/// The same for other input shapes are named `train:VARIANT` and
/// `eval:VARIANT`, and their programs likewise.
inline constexpr char kVariantSeparator = ':';

/// The programs of an artifact.
inline constexpr llvm::StringLiteral kRefreshProgram = "refresh";
inline constexpr llvm::StringLiteral kStepProgram = "step";
inline constexpr llvm::StringLiteral kGradientsProgram = "gradients";
inline constexpr llvm::StringLiteral kEvaluateProgram = "evaluate";
inline constexpr llvm::StringLiteral kVerificationProgram =
    "gradients_without_dropout";

} // namespace quipc

#endif // QUIPC_SUPPORT_NAMES_H
