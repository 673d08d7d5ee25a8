#include "storage/Folder.h"

#include "core/Error.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

namespace quipc::storage {
namespace {

using runtime::Error;

constexpr const char *partialFolder = ".quipc-partial";
constexpr const char *committedFolder = ".quipc-committed";
constexpr const char *allFiles[] = {manifestFile, weightsFile, optimizerFile,
                                    extraFile};

bool isPresent(const Path &path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0;
}

/// Not a link to one: that could lead anywhere.
bool isFolder(const Path &path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

Descriptor openFolder(const Path &path, const char *action) {
  return {path, O_RDONLY | O_DIRECTORY, action};
}

Descriptor lockFolder(const Path &path, int lock, const char *action) {
  Descriptor folder = openFolder(path, action);
  // Some network file systems have no locks. One process needs none.
  static_cast<void>(TEMP_FAILURE_RETRY(flock(folder.number, lock)));
  return folder;
}

void removePartialFiles(const Path &folder) {
  Path partial = folder / partialFolder;
  if (!isFolder(partial))
    return;
  for (const char *name : allFiles)
    unlink((partial / name).c_str());
  rmdir(partial.c_str());
}

} // namespace

FolderReader::FolderReader(const Path &path)
    : folder(lockFolder(path, LOCK_SH, "read the checkpoint")) {
  if (!isPresent(locate(manifestFile)))
    throw Error(QUIPC_INVALID_FILE, "'", path.native(),
                "' is not a checkpoint: it has no ", manifestFile);
}

Path FolderReader::locate(const char *name) const {
  Path waiting = folder.path / committedFolder / name;
  return isPresent(waiting) ? waiting : folder.path / name;
}

FolderWriter::FolderWriter(const Path &path)
    : folder(lockFolder(createFolder(path), LOCK_EX, "write the checkpoint")) {
  moveCommittedFiles();
  for (const char *name : allFiles)
    if (isFolder(path / name) ||
        (isPresent(path / name) && !isPresent(path / manifestFile)))
      throw Error(QUIPC_IO_ERROR, "cannot save to '", path.native(), "': its ",
                  name, " is not part of a checkpoint, and would be lost");
  removePartialFiles(path);
  checkCall(mkdir((path / partialFolder).c_str(), 0777), "create",
            path / partialFolder);
}

FolderWriter::~FolderWriter() { removePartialFiles(folder.path); }

OutputFile FolderWriter::create(const char *name) const {
  return OutputFile(folder.path / partialFolder / name);
}

void FolderWriter::commit() const {
  Path partial = folder.path / partialFolder,
       committed = folder.path / committedFolder;
  openFolder(partial, "write").sync();
  checkCall(std::rename(partial.c_str(), committed.c_str()), "create",
            committed);
  folder.sync();
  moveCommittedFiles();
}

void FolderWriter::moveCommittedFiles() const {
  Path committed = folder.path / committedFolder;
  if (!isFolder(committed))
    return;
  for (const char *name : allFiles)
    if (isPresent(committed / name))
      checkCall(
          std::rename((committed / name).c_str(), (folder.path / name).c_str()),
          "replace", folder.path / name);
  folder.sync();
  checkCall(rmdir(committed.c_str()), "remove", committed);
}

} // namespace quipc::storage
