//===- InitialWeights.cpp - From an archive to safetensors ----------------===//

#include "Interface.h"
#include "quipc/Format/Layout.h"
#include "quipc/Format/Safetensors.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Import/StoredTensors.h"
#include "quipc/Library/Library.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace llvm;
using namespace quipc;

Expected<std::unique_ptr<fb::ArtifactT>>
quipc::unpackArtifact(StringRef bytes) {
  std::string defect;
  if (auto artifact = fb::readArtifact(bytes.data(), bytes.size(), defect))
    return artifact;
  return createStringError(defect);
}

static safetensors::Header listWeights(const fb::ArtifactT &artifact) {
  safetensors::Header header;
  for (const auto &tensor : artifact.tensors)
    if (is_contained({fb::Role::Parameter, fb::Role::Frozen, fb::Role::Buffer},
                     tensor->role))
      header[tensor->name] = {
          {safetensors::dtypeName(static_cast<quipc_dtype>(tensor->dtype)),
           tensor->shape},
          fb::tensorBytes(*tensor)};
  return header;
}

/// The archive gives the tensors in an order of its own.
static Error copyWeights(StringRef archive, safetensors::Header missing,
                         raw_fd_ostream &out) {
  std::string defect;
  std::optional<safetensors::Layout> layout =
      safetensors::layOut(missing, defect);
  if (!layout)
    return createStringError(defect);
  out << layout->start;
  uint64_t offset = layout->start.size();
  for (const std::string &name : layout->order)
    missing[name].offset = std::exchange(offset, offset + missing[name].bytes);

  auto copy = [&](const StoredTensor &tensor) -> Error {
    auto wanted = missing.extract(tensor.name.str());
    if (!wanted)
      return Error::success();
    safetensors::Type type{tensor.dtype.str(), tensor.shape.vec()};
    if (type != wanted.mapped().type)
      return createStringError("the archive stores '" + tensor.name + "' as " +
                               type.text() + ", but its graph reads " +
                               wanted.mapped().type.text());
    out.seek(wanted.mapped().offset);
    out << tensor.bytes;
    return errorCodeToError(out.error());
  };
  if (Error error = readStoredTensors(archive, copy))
    return error;
  if (!missing.empty())
    return createStringError("the archive holds no values for '" +
                             missing.begin()->first + "'");
  out.flush();
  return errorCodeToError(out.error());
}

static Error replaceWeights(const fb::ArtifactT &artifact, StringRef archive,
                            StringRef path) {
  Expected<sys::fs::TempFile> file =
      sys::fs::TempFile::create(path + ".temp-%%%%%%");
  if (!file)
    return file.takeError();
  raw_fd_ostream out(file->FD, /*shouldClose=*/false);
  Error error = copyWeights(archive, listWeights(artifact), out);
  out.flush();
  out.clear_error();
  return error ? joinErrors(std::move(error), file->discard())
               : file->keep(path);
}

Expected<bool> quipc::writeInitialWeights(StringRef artifact, StringRef archive,
                                          StringRef path) {
  Expected<bool> hasWeights = holdsStoredTensors(archive);
  if (!hasWeights || !*hasWeights)
    return hasWeights;
  auto unpacked = unpackArtifact(artifact);
  if (!unpacked)
    return unpacked.takeError();
  if (Error error = replaceWeights(**unpacked, archive, path))
    return createFileError(path, std::move(error));
  return true;
}

/// No other program spells a header as `layOut` does.
static bool holdsWeightsOf(StringRef artifact, StringRef weights) {
  std::string defect;
  auto unpacked = fb::readArtifact(artifact.data(), artifact.size(), defect);
  std::optional<safetensors::Layout> layout =
      unpacked ? safetensors::layOut(listWeights(*unpacked), defect)
               : std::nullopt;
  return layout && weights.starts_with(layout->start);
}

Error quipc::writeWeightsBeside(StringRef artifact, StringRef archive,
                                StringRef path) {
  Expected<bool> hasWeights = holdsStoredTensors(archive);
  if (!hasWeights || !*hasWeights)
    return hasWeights.takeError();
  auto map = [](const Twine &name) {
    auto file = MemoryBuffer::getFile(name, /*IsText=*/false,
                                      /*RequiresNullTerminator=*/false);
    return file ? std::move(*file) : MemoryBuffer::getMemBuffer("");
  };
  std::string beside = (path + ".safetensors").str();
  if (std::unique_ptr<MemoryBuffer> weights = map(beside);
      sys::fs::exists(beside) &&
      !holdsWeightsOf(artifact, weights->getBuffer()) &&
      !holdsWeightsOf(map(path)->getBuffer(), weights->getBuffer()))
    return createStringError(
        "the weights: '" + beside +
        "' already exists, and is not what quipc wrote "
        "for this artifact. Give -o another name, or move that file");
  return writeInitialWeights(artifact, archive, beside).takeError();
}
