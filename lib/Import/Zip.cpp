//===- Zip.cpp - Reads the files of a .pt2 archive ------------------------===//

#include "Zip.h"

#include "Limits.h"
#include "quipc/Support/JsonText.h"
#include "llvm/Support/FileSystem.h"

using llvm::Expected;
using llvm::StringRef;
using llvm::Twine;

namespace quipc::importer {

Expected<ZipFolder> ZipFolder::open(StringRef path) {
  if (std::error_code error =
          llvm::sys::fs::access(path, llvm::sys::fs::AccessMode::Exist))
    return llvm::errorCodeToError(error);
  ZipFolder folder;
  folder.zip.reset(unzOpen64(path.str().c_str()));
  void *zip = folder.zip.get();
  if (!zip || unzGoToFirstFile(zip) != UNZ_OK)
    return llvm::createStringError(
        "not a zip file, as quipc.export and torch.export.save write");

  std::string root;
  int status = UNZ_OK;
  for (; status == UNZ_OK; status = unzGoToNextFile(zip)) {
    char buffer[4096] = {};
    unz_file_info64 info;
    unz64_file_pos position;
    if (unzGetCurrentFileInfo64(zip, &info, buffer, sizeof(buffer) - 1, nullptr,
                                0, nullptr, 0) != UNZ_OK ||
        unzGetFilePos64(zip, &position) != UNZ_OK)
      break;
    StringRef name = buffer;
    if (root.empty())
      root = name.split('/').first.str() + "/";
    if (name.consume_front(root))
      folder.files[name] = {position, info.uncompressed_size};
  }
  if (status != UNZ_END_OF_LIST_OF_FILE)
    return llvm::createStringError("its list of files is damaged");
  return folder;
}

Expected<std::string> ZipFolder::read(StringRef name, uint64_t limit) {
  auto found = files.find(name);
  if (found == files.end())
    return llvm::createStringError("the archive has no " + name);
  const File &file = found->second;
  if (file.bytes > limit)
    return llvm::createStringError(name + " has " + Twine(file.bytes) +
                                   " bytes, above the limit of " +
                                   Twine(limit));
  // The listed size may be false, so memory grows only with what arrives.
  std::string bytes;
  int status = unzGoToFilePos64(zip.get(), &file.position);
  if (status == UNZ_OK)
    status = unzOpenCurrentFile(zip.get());
  if (status == UNZ_OK) {
    char block[1 << 16];
    while (bytes.size() <= file.bytes &&
           (status = unzReadCurrentFile(zip.get(), block, sizeof(block))) > 0)
      bytes.append(block, status);
  }
  // Closing compares the checksum.
  if (status != UNZ_OK || unzCloseCurrentFile(zip.get()) != UNZ_OK ||
      bytes.size() != file.bytes)
    return llvm::createStringError(name + " is damaged");
  return bytes;
}

Expected<std::string> ZipFolder::readJsonText(StringRef name) {
  std::scoped_lock lock(*reading);
  Expected<std::string> text =
      read(name, std::min(kMaxJsonFileBytes, kMaxJsonBytes - jsonBytesRead));
  if (text)
    jsonBytesRead += text->size();
  return text;
}

Expected<llvm::json::Value> ZipFolder::parseWhole(StringRef name,
                                                  StringRef text) {
  Expected<llvm::json::Value> json = parseJson(text);
  if (!json)
    return llvm::createStringError(name + " " +
                                   llvm::toString(json.takeError()));
  return json;
}

} // namespace quipc::importer
