// Replaces a checkpoint's files all at once, with nothing but rename(), which
// network file systems have too.
//
// The new files are written into a hidden folder, whose renaming commits them.
// They then move up one by one. Readers prefer a file that has not moved yet,
// and the next writer finishes what an interrupted one began.

#ifndef QUIPC_RUNTIME_STORAGE_FOLDER_H
#define QUIPC_RUNTIME_STORAGE_FOLDER_H

#include "storage/File.h"

namespace quipc::storage {

constexpr const char *manifestFile = "quipc-checkpoint.json";
constexpr const char *weightsFile = "weights.safetensors";
constexpr const char *optimizerFile = "optimizer.safetensors";
constexpr const char *extraFile = "extra.json";

/// Keeps writers out while it lives.
class FolderReader {
public:
  explicit FolderReader(const Path &path);

  InputFile open(const char *name) const { return InputFile(locate(name)); }

private:
  Path locate(const char *name) const;

  Descriptor folder;
};

/// Keeps readers and other writers out. Without a commit, nothing changes.
class FolderWriter {
public:
  explicit FolderWriter(const Path &path);
  ~FolderWriter();

  OutputFile create(const char *name) const;
  void commit() const;

private:
  void moveCommittedFiles() const;

  Descriptor folder;
};

} // namespace quipc::storage

#endif // QUIPC_RUNTIME_STORAGE_FOLDER_H
