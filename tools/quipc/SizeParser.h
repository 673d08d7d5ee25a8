//===- SizeParser.h - Flags that are amounts of memory ----------*- C++ -*-===//

#ifndef QUIPC_TOOLS_QUIPC_SIZEPARSER_H
#define QUIPC_TOOLS_QUIPC_SIZEPARSER_H

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/CommandLine.h"

namespace quipc {

/// Takes bytes, or a size with the units that the Python package takes.
/// LLVM's parser of int64_t is final.
struct SizeParser : llvm::cl::parser<long long> {
  using parser::parser;

  /// True on failure.
  static bool parse(llvm::cl::Option &flag, llvm::StringRef /*name*/,
                    llvm::StringRef text, long long &bytes) {
    if (!text.getAsInteger(0, bytes))
      return false;
    llvm::StringRef digits =
        text.take_front(text.find_first_not_of("0123456789."));
    double unit = llvm::StringSwitch<double>(text.substr(digits.size()).trim())
                      .CaseLower("b", 1)
                      .CaseLower("kb", 1e3)
                      .CaseLower("mb", 1e6)
                      .CaseLower("gb", 1e9)
                      .CaseLower("tb", 1e12)
                      .CaseLower("kib", 0x1p10)
                      .CaseLower("mib", 0x1p20)
                      .CaseLower("gib", 0x1p30)
                      .CaseLower("tib", 0x1p40)
                      .Default(0);
    double number = 0;
    if (unit == 0 || digits.empty() || !llvm::to_float(digits, number) ||
        number * unit >= 0x1p63)
      return flag.error("'" + text +
                        "' must be a number of bytes, or a size such as 20GiB");
    bytes = static_cast<int64_t>(number * unit);
    return false;
  }
};

} // namespace quipc

#endif // QUIPC_TOOLS_QUIPC_SIZEPARSER_H
