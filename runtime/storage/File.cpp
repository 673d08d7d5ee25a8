#include "storage/File.h"

#include "core/Error.h"

#include <fcntl.h>
#include <iomanip>
#include <sys/stat.h>
#include <thread>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace quipc::storage {

using runtime::Error;

class Hasher {
public:
  Hasher() { XXH3_64bits_reset(&state); }

  void add(std::string_view data) {
    XXH3_64bits_update(&state, data.data(), data.size());
  }
  std::string finish() const {
    return fb::concat(std::hex, std::setfill('0'), std::setw(16),
                      XXH3_64bits_digest(&state));
  }

private:
  XXH3_state_t state{};
};

std::string hashPieces(uint64_t total, const ReadPiece &read) {
  Hasher hasher;
  std::string piece, previous;
  forEachPiece(total, [&](uint64_t offset, size_t bytes) {
    // Hashing takes about as long as reading, so it lags by one piece.
    std::jthread hashing;
    if (offset > 0)
      hashing = std::jthread([&] { hasher.add(previous); });
    piece.resize(bytes);
    read(offset, piece.data(), bytes);
    hashing = {};
    piece.swap(previous);
  });
  hasher.add(previous);
  return hasher.finish();
}

void checkCall(int64_t result, const char *action, const Path &path) {
  if (result < 0)
    throw Error(QUIPC_IO_ERROR, "cannot ", action, " '", path.native(),
                "': ", std::generic_category().message(errno));
}

Path createFolder(const Path &path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error)
    throw Error(QUIPC_IO_ERROR, "cannot create the folder '", path.native(),
                "': ", error.message());
  return path;
}

Descriptor::Descriptor(Path path, int flags, const char *action)
    : path(std::move(path)),
      number(open(this->path.c_str(), flags | O_CLOEXEC, 0666)) {
  checkCall(number, action, this->path);
}

Descriptor::~Descriptor() {
  if (number >= 0)
    close(number);
}

void Descriptor::sync() const {
  // EINVAL: this file system has nothing to sync, as some have for folders.
  if (TEMP_FAILURE_RETRY(fsync(number)) < 0 && errno != EINVAL)
    checkCall(-1, "write", path);
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(const Path &path)
    : descriptor(path, O_RDONLY | O_NONBLOCK, "read") {
  struct stat status{};
  checkCall(fstat(descriptor.number, &status), "read", path);
  if (!S_ISREG(status.st_mode))
    throw Error(QUIPC_IO_ERROR, "cannot read '", path.native(),
                "': it is not a regular file");
  size = status.st_size;
}

void InputFile::read(uint64_t offset, void *data, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor.number,
                                             static_cast<char *>(data) + done,
                                             bytes - done, offset + done));
    checkCall(count, "read", getPath());
    if (count == 0)
      throw Error(QUIPC_IO_ERROR, "'", getPath().native(),
                  "' became shorter while it was read");
    done += count;
  }
}

std::string InputFile::read(uint64_t offset, size_t bytes) const {
  std::string data(bytes, '\0');
  read(offset, data.data(), bytes);
  return data;
}

std::string InputFile::hash() const {
  return hashPieces(size, [&](uint64_t offset, void *data, size_t bytes) {
    read(offset, data, bytes);
  });
}

safetensors::Header InputFile::readTensorHeader() const {
  std::string defect;
  std::optional header = safetensors::readHeader(
      [&](uint64_t offset, size_t bytes) { return read(offset, bytes); }, size,
      defect);
  if (!header)
    throw Error(QUIPC_INVALID_FILE, "'", getPath().native(),
                "' is not a valid safetensors file: ", defect);
  return std::move(*header);
}

OutputFile::OutputFile(const Path &path)
    : descriptor(path, O_WRONLY | O_CREAT | O_EXCL, "write"),
      hasher(std::make_unique<Hasher>()) {}

OutputFile::~OutputFile() = default;

void OutputFile::append(std::string_view data) {
  hasher->add(data);
  size += data.size();
  while (!data.empty()) {
    ssize_t count =
        TEMP_FAILURE_RETRY(write(descriptor.number, data.data(), data.size()));
    checkCall(count, "write", descriptor.path);
    data.remove_prefix(count);
  }
}

Digest OutputFile::finish() {
  descriptor.sync();
  return {size, hasher->finish()};
}

} // namespace quipc::storage
