// Files that are read and written in pieces. Failures are thrown as Error.

#ifndef QUIPC_RUNTIME_STORAGE_FILE_H
#define QUIPC_RUNTIME_STORAGE_FILE_H

#include "quipc/Format/Safetensors.h"

#include <filesystem>
#include <memory>
#include <string_view>
#include <utility>

namespace quipc::storage {

using Path = std::filesystem::path;

/// The most that is held in memory at once.
constexpr size_t pieceBytes = 8 << 20;

/// Calls `visit(offset, bytes)` for each piece of `total` bytes.
template <typename Visit>
void forEachPiece(uint64_t total, const Visit &visit) {
  for (uint64_t offset = 0; offset < total; offset += pieceBytes)
    visit(offset, std::min<uint64_t>(pieceBytes, total - offset));
}

/// Throws "cannot `action` 'path'" with errno's reason if a system call failed.
void checkCall(int64_t result, const char *action, const Path &path);

/// With its parents, unless it exists. Returns `path`.
Path createFolder(const Path &path);

class Descriptor {
public:
  Descriptor(Path path, int flags, const char *action);
  Descriptor(Descriptor &&other) noexcept
      : path(std::move(other.path)), number(std::exchange(other.number, -1)) {}
  ~Descriptor();

  /// Waits until the disk has all that was written.
  void sync() const;

  Path path;
  int number;
};

/// A file's size, and its XXH3 hash in hexadecimal.
struct Digest {
  uint64_t bytes = 0;
  std::string hash;
};

using ReadPiece =
    std::function<void(uint64_t offset, void *data, size_t bytes)>;

/// The XXH3 hash of `total` bytes, in hexadecimal.
std::string hashPieces(uint64_t total, const ReadPiece &read);

class InputFile {
public:
  explicit InputFile(const Path &path);

  const Path &getPath() const { return descriptor.path; }
  uint64_t getSize() const { return size; }
  void read(uint64_t offset, void *data, size_t bytes) const;
  std::string read(uint64_t offset, size_t bytes) const;
  std::string hash() const;
  safetensors::Header readTensorHeader() const;

private:
  Descriptor descriptor;
  uint64_t size;
};

class Hasher;

/// A file that did not exist before.
class OutputFile {
public:
  explicit OutputFile(const Path &path);
  ~OutputFile();

  void append(std::string_view data);
  /// Syncs the file.
  Digest finish();

private:
  Descriptor descriptor;
  std::unique_ptr<Hasher> hasher;
  uint64_t size = 0;
};

} // namespace quipc::storage

#endif // QUIPC_RUNTIME_STORAGE_FILE_H
