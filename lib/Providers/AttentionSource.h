//===- AttentionSource.h - The text of an attention's kernels ---*- C++ -*-===//

#ifndef QUIPC_LIB_PROVIDERS_ATTENTIONSOURCE_H
#define QUIPC_LIB_PROVIDERS_ATTENTIONSOURCE_H

#include "dialects/Quip/Attention.h"
#include "kernels/AttentionArguments.h"

namespace quipc {

/// Lengths and strides are not in it, so all variants of a step share their
/// code.
class AttentionSource {
public:
  /// The sizes are rounded up to whole panels. Fails with a message.
  static mlir::FailureOr<AttentionSource> of(const quip::AnyAttention &op,
                                             int keySize, int valueSize);

  /// `file`, of kernels/, with all that AttentionRules.h asks for.
  std::string print(attention::Pass pass, int rows, llvm::StringRef entry,
                    llvm::StringRef file) const;
  /// The small kernels, which know nothing of the scores.
  std::string printEnds() const;

private:
  std::string sizes, switches, change;
};

} // namespace quipc

#endif // QUIPC_LIB_PROVIDERS_ATTENTIONSOURCE_H
