//===- Manifest.h - What the module says about training ---------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_MANIFEST_H
#define QUIPC_SUPPORT_MANIFEST_H

#include "llvm/ADT/StringRef.h"

namespace quipc {

/// The imported functions. They take no arguments, and end by writing the Loss
/// state.
inline constexpr llvm::StringLiteral kTrainFunction = "train";
inline constexpr llvm::StringLiteral kEvalFunction = "eval";

/// The same for other input shapes are named `train:VARIANT` and
/// `eval:VARIANT`, and their programs likewise.
inline constexpr char kVariantSeparator = ':';

/// Module attribute, an i64, which a function may override. Input states have
/// that many copies.
inline constexpr llvm::StringLiteral kMicroBatchesAttr = "quip.micro_batches";
/// Module attribute: "fp32", "bf16" or "fp16".
inline constexpr llvm::StringLiteral kPrecisionAttr = "quip.precision";
/// Module attribute: {kind = "adamw", groups = [{parameters = [@w], lr = 0.1,
/// nesterov = false}]}. Numbers are f64, and absent ones are 0 or false.
inline constexpr llvm::StringLiteral kOptimizerAttr = "quip.optimizer";

/// Module attribute, an i64: the processes that share each batch.
inline constexpr llvm::StringLiteral kRanksAttr = "quip.ranks";

/// Function attribute: it runs once for each micro-batch.
inline constexpr llvm::StringLiteral kPerMicroBatchAttr =
    "quip.per_micro_batch";

/// The programs of an artifact.
inline constexpr llvm::StringLiteral kRefreshProgram = "refresh";
inline constexpr llvm::StringLiteral kStepProgram = "step";
inline constexpr llvm::StringLiteral kGradientsProgram = "gradients";
inline constexpr llvm::StringLiteral kEvaluateProgram = "evaluate";
inline constexpr llvm::StringLiteral kVerificationProgram =
    "gradients_without_dropout";

} // namespace quipc

#endif // QUIPC_SUPPORT_MANIFEST_H
