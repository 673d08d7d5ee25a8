//===- Zip.h - Reads the files of a .pt2 archive ----------------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_ZIP_H
#define QUIPC_LIB_IMPORT_ZIP_H

#include "llvm/ADT/StringMap.h"
#include "llvm/Support/JSON.h"

#include <minizip/unzip.h>
#include <mutex>

namespace quipc::importer {

/// A zip file that keeps everything in one root folder.
class ZipFolder {
public:
  static llvm::Expected<ZipFolder> open(llvm::StringRef path);

  bool contains(llvm::StringRef name) const { return files.contains(name); }
  /// Refuses a file of more than `limit` bytes.
  llvm::Expected<std::string> read(llvm::StringRef name, uint64_t limit);

  /// Threads may do this side by side.
  template <typename T>
  llvm::Error parse(llvm::StringRef name, T &result) {
    llvm::Expected<std::string> text = readJsonText(name);
    if (!text)
      return text.takeError();
    if constexpr (requires { parseInPieces(*text, result); })
      if (parseInPieces(*text, result))
        return llvm::Error::success();
    llvm::Expected<llvm::json::Value> json = parseWhole(name, *text);
    if (!json)
      return json.takeError();
    llvm::json::Path::Root errors(name);
    return fromJSON(*json, result, errors) ? llvm::Error::success()
                                           : errors.getError();
  }

private:
  struct File {
    unz64_file_pos position;
    uint64_t bytes;
  };

  llvm::Expected<std::string> readJsonText(llvm::StringRef name);
  static llvm::Expected<llvm::json::Value> parseWhole(llvm::StringRef name,
                                                      llvm::StringRef text);

  std::unique_ptr<void, decltype(&unzClose)> zip{nullptr, unzClose};
  /// By path in the root folder.
  llvm::StringMap<File> files;
  uint64_t jsonBytesRead = 0;
  std::unique_ptr<std::mutex> reading = std::make_unique<std::mutex>();
};

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_ZIP_H
