//===- Noise.h - Random numbers other than dropout's ------------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_NOISE_H
#define QUIPC_SUPPORT_NOISE_H

#include "llvm/ADT/StringRef.h"

namespace quipc {

/// On a quip.dropout of f32 or f64: it drops nothing, but adds noise that is
/// uniform from -probability up to probability. So whatever turns dropout off,
/// or keys its masks, does the same for every other draw.
inline constexpr llvm::StringLiteral kAddsNoiseAttr = "quip.adds_noise";

} // namespace quipc

#endif // QUIPC_SUPPORT_NOISE_H
