//===- StoredTensors.cpp - The raw weights in a .pt2 file -----------------===//

#include "quipc/Import/StoredTensors.h"

#include "Archive.h"
#include "Zip.h"
#include "llvm/ADT/StringSet.h"

using llvm::Error;
using llvm::Expected;
using llvm::StringRef;
using namespace quipc;
using namespace quipc::importer;

namespace {
struct ElementType {
  /// The export schema's number.
  int64_t scalarType;
  llvm::StringLiteral name;
  int64_t bytes;
};
} // namespace

static constexpr ElementType kElementTypes[] = {
    {1, "U8", 1},    {2, "I8", 1},   {3, "I16", 2}, {4, "I32", 4},
    {5, "I64", 8},   {6, "F16", 2},  {7, "F32", 4}, {8, "F64", 8},
    {12, "BOOL", 1}, {13, "BF16", 2}};

static std::string gatherElements(StringRef storage,
                                  const StridedLayout &layout, int64_t width) {
  int64_t count = countElements(layout.shape).value_or(0);
  if (layout.isDense())
    return storage.substr(layout.offset * width, count * width).str();
  std::string dense;
  for (int64_t element = 0; element < count; ++element) {
    int64_t position = layout.offset, rest = element;
    for (auto [size, stride] :
         llvm::reverse(llvm::zip(layout.shape, layout.strides))) {
      position += rest % size * stride;
      rest /= size;
    }
    dense += storage.substr(position * width, width);
  }
  return dense;
}

static Error readTensor(ZipFolder &folder, StringRef name,
                        const Payload &payload, StoredTensorReceiver receive) {
  auto refuse = [&](const llvm::Twine &reason) {
    return llvm::createStringError("'" + name + "' " + reason);
  };
  if (payload.isPickled || !payload.record)
    return refuse("is stored as a pickle, which quipc never opens");
  const TensorRecord &record = *payload.record;
  if (record.isEmpty())
    return Error::success();
  if (record.device == "meta")
    return refuse("was exported on the meta device, and has no values");
  const ElementType *element =
      llvm::find_if(kElementTypes, [&](const ElementType &type) {
        return type.scalarType == record.scalarType;
      });
  if (element == std::end(kElementTypes) || !record.isStrided ||
      record.isDynamic)
    return refuse("has a dtype or layout that is not supported");

  Expected<std::string> storage = folder.read(payload.file, kMaxElements);
  if (!storage)
    return storage.takeError();
  int64_t held = static_cast<int64_t>(storage->size()) / element->bytes;
  if (endOf(record.layout) > held)
    return refuse("reaches beyond the end of " + payload.file);
  if (countElements(record.layout.shape) > std::max(held, kMaxExpandedElements))
    return refuse("is expanded beyond the limit of " +
                  llvm::Twine(kMaxExpandedElements) + " elements");
  std::string bytes = gatherElements(*storage, record.layout, element->bytes);
  return receive({name, element->name, record.layout.shape, bytes});
}

Expected<bool> quipc::holdsStoredTensors(StringRef path) {
  Expected<ZipFolder> folder = ZipFolder::open(path);
  if (!folder)
    return folder.takeError();
  if (!folder->contains("data/weights/model_weights_config.json"))
    return false;
  Expected<Payloads> payloads = readPayloads(*folder);
  if (!payloads)
    return payloads.takeError();
  return llvm::none_of(
      llvm::make_second_range(*payloads), [](const Payload &payload) {
        return payload.record && payload.record->device == "meta";
      });
}

Error quipc::readStoredTensors(StringRef path, StoredTensorReceiver receive) {
  Expected<Archive> archive = readArchive(path);
  if (!archive)
    return archive.takeError();
  Expected<ZipFolder> folder = ZipFolder::open(path);
  if (!folder)
    return folder.takeError();
  Expected<Payloads> payloads = readPayloads(*folder);
  if (!payloads)
    return payloads.takeError();

  // The stored names are those of the training graph. What only other graphs
  // use is stored under its own name.
  llvm::StringSet<> seen;
  for (const GraphEntry &graph :
       llvm::concat<GraphEntry>(archive->graphs, archive->unsplitGraphs)) {
    for (const auto &[key, tensor] : graph.tensors) {
      if (!seen.insert(tensor.name).second)
        continue;
      bool isTraining = &graph == &archive->graphs.front();
      auto found = payloads->find(isTraining ? key : tensor.name);
      if (found == payloads->end())
        return llvm::createStringError("the archive holds no values for '" +
                                       tensor.name + "'");
      if (Error error =
              readTensor(*folder, tensor.name, found->second, receive))
        return error;
    }
  }
  return Error::success();
}
