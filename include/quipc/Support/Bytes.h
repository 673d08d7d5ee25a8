//===- Bytes.h - Sizes for people -------------------------------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_BYTES_H
#define QUIPC_SUPPORT_BYTES_H

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"

#include <cmath>

namespace quipc {

/// "12 B" or "1.50 GiB".
inline std::string describeBytes(uint64_t bytes) {
  int unit = static_cast<int>(llvm::Log2_64(bytes | 1) / 10);
  if (unit == 0)
    return llvm::formatv("{0} B", bytes);
  return llvm::formatv("{0:F2} {1}iB",
                       std::ldexp(static_cast<double>(bytes), -10 * unit),
                       " KMGTPE"[unit]);
}

} // namespace quipc

#endif // QUIPC_SUPPORT_BYTES_H
