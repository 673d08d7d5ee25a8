//===- JsonText.h - Parses JSON from a file ---------------------*- C++ -*-===//

#ifndef QUIPC_SUPPORT_JSONTEXT_H
#define QUIPC_SUPPORT_JSONTEXT_H

#include "llvm/Support/JSON.h"

namespace quipc {

/// An archive's region takes seven levels, so this also bounds their nesting.
inline constexpr int64_t kMaxJsonDepth = 256;

/// LLVM's parser recurses once for each level, without a limit. An error says
/// what is wrong with the text, as in "is not JSON".
llvm::Expected<llvm::json::Value> parseJson(llvm::StringRef text);

/// The members of the array or object that `keys` lead to, as runs of a few
/// kilobytes without the commas between them. Empty if there is none. Only
/// parsing them and the rest of the text tells whether that is JSON.
llvm::SmallVector<llvm::StringRef>
sliceJson(llvm::StringRef text, llvm::ArrayRef<llvm::StringRef> keys);

/// The outermost objects that are the value of `key`, at any depth.
llvm::SmallVector<llvm::StringRef> findJsonObjects(llvm::StringRef text,
                                                   llvm::StringRef key);

} // namespace quipc

#endif // QUIPC_SUPPORT_JSONTEXT_H
