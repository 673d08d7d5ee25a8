// A `.quip` file: an artifact's FlatBuffer, then the 64-bit XXH3 hash of that.

#include "Version1.h"
#include "quipc/Format/Verifier.h"
#include "quipc/Format/schema/Artifact_bfbs_generated.h"

#include <cstring>
#include <flatbuffers/reflection.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace quipc::fb {
namespace {

using flatbuffers::Table;
using flatbuffers::uoffset_t;

constexpr size_t headerBytes = 8;
constexpr size_t checksumBytes = sizeof(XXH64_hash_t);

/// What FlatBuffers' verifier leaves out. Unpacking copies an object for each
/// offset that leads to it, so a small file that shares objects could take any
/// amount of memory; ours share none. And a vector's items may be misaligned.
class UnpackingCheck {
public:
  explicit UnpackingCheck(size_t bytes) : room(static_cast<int64_t>(bytes)) {}

  bool fits(const uint8_t *verified) {
    return fits(*schema.root_table(), *flatbuffers::GetAnyRoot(verified));
  }

private:
  bool take(size_t bytes) { return (room -= static_cast<int64_t>(bytes)) >= 0; }

  bool fits(const reflection::Object &type, const Table &table) {
    for (const reflection::Field *field : *type.fields())
      if (table.CheckField(field->offset()) && !fits(table, *field))
        return false;
    return take(sizeof(uoffset_t));
  }

  bool fits(const Table &table, const reflection::Field &field) {
    switch (field.type()->base_type()) {
    case reflection::String:
      return take(flatbuffers::GetFieldS(table, field)->size());
    case reflection::Vector:
      return fits(*field.type(), *flatbuffers::GetFieldAnyV(table, field));
    case reflection::Obj:
    case reflection::Union: {
      const reflection::Object *inner = findObject(table, field);
      return !inner || inner->is_struct() ||
             fits(*inner, *flatbuffers::GetFieldT(table, field));
    }
    default:
      return true;
    }
  }

  bool fits(const reflection::Type &type,
            const flatbuffers::VectorOfAny &items) {
    size_t itemBytes =
        flatbuffers::GetTypeSizeInline(type.element(), type.index(), schema);
    bool holdsObjects = type.element() == reflection::Obj,
         holdsTables = holdsObjects && !getObject(type).is_struct();
    size_t alignment =
        holdsObjects && !holdsTables ? getObject(type).minalign() : itemBytes;
    bool isAligned = reinterpret_cast<uintptr_t>(items.Data()) % alignment == 0;
    if (!take(items.size() * itemBytes) || (items.size() > 0 && !isAligned))
      return false;
    for (uoffset_t index = 0; holdsTables && index < items.size(); ++index)
      if (!fits(getObject(type),
                *flatbuffers::GetAnyVectorElemPointer<const Table>(&items,
                                                                   index)))
        return false;
    return true;
  }

  const reflection::Object &getObject(const reflection::Type &type) const {
    return *schema.objects()->Get(type.index());
  }

  /// Null for an unknown member of a union, which is not unpacked.
  const reflection::Object *findObject(const Table &table,
                                       const reflection::Field &field) const {
    if (field.type()->base_type() == reflection::Obj)
      return &getObject(*field.type());
    // A union's tag is the field before it.
    auto tag = table.GetField<uint8_t>(
        field.offset() - sizeof(flatbuffers::voffset_t), 0);
    const reflection::EnumVal *member =
        schema.enums()->Get(field.type()->index())->values()->LookupByKey(tag);
    return tag != 0 && member ? &getObject(*member->union_type()) : nullptr;
  }

  const reflection::Schema &schema = getSchema();
  int64_t room;

  static const reflection::Schema &getSchema() {
    // The generated array is not aligned.
    static const std::vector<uint8_t> aligned(ArtifactBinarySchema::data(),
                                              ArtifactBinarySchema::data() +
                                                  ArtifactBinarySchema::size());
    return *reflection::GetSchema(aligned.data());
  }
};

bool isIntact(const std::vector<uint8_t> &buffer, const uint8_t *checksum) {
  XXH64_hash_t hash = XXH3_64bits(buffer.data(), buffer.size());
  // The default limit on tables is too low for a long program.
  constexpr uoffset_t maxDepth = 64;
  flatbuffers::Verifier verifier(buffer.data(), buffer.size(), maxDepth,
                                 buffer.size() / sizeof(uoffset_t));
  return std::memcmp(&hash, checksum, checksumBytes) == 0 &&
         VerifyArtifactBuffer(verifier) &&
         UnpackingCheck(buffer.size()).fits(buffer.data());
}

} // namespace

std::string packArtifact(const ArtifactT &artifact) {
  flatbuffers::FlatBufferBuilder builder;
  FinishArtifactBuffer(builder, Artifact::Pack(builder, &artifact));
  std::string file(reinterpret_cast<const char *>(builder.GetBufferPointer()),
                   builder.GetSize());
  XXH64_hash_t hash = XXH3_64bits(file.data(), file.size());
  return file.append(reinterpret_cast<const char *>(&hash), checksumBytes);
}

std::unique_ptr<ArtifactT> readArtifact(const void *data, size_t bytes,
                                        std::string &defect) {
  if (bytes < headerBytes || bytes >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      !ArtifactBufferHasIdentifier(data)) {
    defect = "this is not a .quip file";
    return nullptr;
  }

  // FlatBuffers reads in place, and the caller's bytes may be misaligned.
  const auto *begin = static_cast<const uint8_t *>(data),
             *checksum = begin + bytes - checksumBytes;
  std::vector<uint8_t> aligned(begin, checksum);
  if (!isIntact(aligned, checksum)) {
    defect = "the .quip file is truncated or damaged";
    return nullptr;
  }

  std::unique_ptr<ArtifactT> artifact = UnPackArtifact(aligned.data());
  std::optional<std::string> found;
  if (artifact->version == FormatVersion::V1)
    found = migrateVersion1(*artifact);
  if (!found)
    found = findDefect(*artifact);
  if (found) {
    defect = *found;
    return nullptr;
  }
  return artifact;
}

} // namespace quipc::fb
