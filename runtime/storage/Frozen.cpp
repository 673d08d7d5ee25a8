#include "storage/Frozen.h"

#include "quipc/Format/Message.h"

#include <cstring>
#include <set>

namespace quipc::storage {
namespace {

// Stored checkpoints depend on which elements these two pick.
constexpr size_t windows = 4;
constexpr size_t windowElements = 8;
/// In units of the last place of an f32 or f64.
constexpr uint64_t roundingSlack = 16;

/// The loss's own constants are code, and vary with the batch's shape.
bool isLiteral(const std::string &name) {
  return name.starts_with("literal_tensor_");
}

/// A tensor outside the model has only a number, which each export gives anew.
bool isAnonymous(const std::string &name) {
  return name.find("lifted_tensor_") != std::string::npos ||
         name.ends_with('\'');
}

std::vector<uint64_t> sampleElements(const Tensor &tensor) {
  size_t width = safetensors::elementBytes(tensor.type.dtype);
  uint64_t count = tensor.bytes / width;
  size_t length = std::min<uint64_t>(count, windowElements);
  std::vector<uint64_t> elements;
  for (size_t window = 0; window < windows && length > 0; ++window) {
    char bytes[windowElements * sizeof(uint64_t)];
    tensor.read((count - length) * window / (windows - 1) * width, bytes,
                length * width);
    for (size_t index = 0; index < length; ++index)
      std::memcpy(&elements.emplace_back(0), bytes + index * width, width);
  }
  return elements;
}

bool haveLikeValues(const FrozenIdentity &ours, const FrozenIdentity &stored) {
  if (!stored.hash.empty())
    return ours.hash == stored.hash;
  if (ours.sample.size() != stored.sample.size())
    return false;
  bool isWide = ours.type.starts_with("F32") || ours.type.starts_with("F64");
  size_t unlike = 0;
  for (size_t index = 0; index < ours.sample.size(); ++index) {
    auto [low, high] = std::minmax(ours.sample[index], stored.sample[index]);
    unlike += high - low > (isWide ? roundingSlack : 0);
  }
  // A narrow value that was rounded the other way is rare.
  return unlike <= ours.sample.size() / 16;
}

/// Whether evaluation alone may account for a tensor that `other` lacks.
bool mayHaveMore(const FrozenIdentities &one, const FrozenIdentities &other) {
  return one.evaluates && !other.evaluates;
}

const std::string *findSurplus(const FrozenIdentities &one,
                               const FrozenIdentities &other) {
  if (mayHaveMore(one, other))
    return nullptr;
  for (const auto &[name, identity] : one.tensors)
    if (!isAnonymous(name) && !other.tensors.contains(name))
      return &name;
  return nullptr;
}

/// An anonymous tensor whose values `other` has under no name.
const FrozenIdentity *findStranger(const FrozenIdentities &one,
                                   const FrozenIdentities &other) {
  std::set<std::pair<std::string_view, std::string_view>> known;
  for (const auto &[name, identity] : other.tensors)
    known.emplace(identity.type, identity.hash);
  for (const auto &[name, identity] : one.tensors)
    if (isAnonymous(name) && !known.contains({identity.type, identity.hash}))
      return &identity;
  return nullptr;
}

FrozenIdentities identify(const Tensors &frozen, bool evaluates, bool hashes) {
  FrozenIdentities identities{evaluates, hashes, {}};
  for (const auto &[name, tensor] : frozen)
    if (!isLiteral(name))
      identities.tensors[name] = {tensor.type.text(),
                                  hashes ? hashPieces(tensor.bytes, tensor.read)
                                         : "",
                                  sampleElements(tensor)};
  return identities;
}

} // namespace

bool hasEvaluation(quipc_trainer *trainer) {
  const quipc_artifact *artifact = quipc_trainer_artifact(trainer);
  for (size_t index = 0;
       const char *name = quipc_artifact_program_name(artifact, index); ++index)
    if (std::string_view(name).starts_with("evaluate"))
      return true;
  return false;
}

FrozenIdentities identify(const Tensors &frozen, bool evaluates) {
  return identify(frozen, evaluates, /*hashes=*/true);
}

std::optional<std::string> findMismatch(const Tensors &frozen, bool evaluates,
                                        const FrozenIdentities &stored) {
  FrozenIdentities wanted = identify(frozen, evaluates, stored.isComplete);
  if (const std::string *name = findSurplus(wanted, stored))
    return fb::concat("its model has no frozen '", *name, "'");
  if (const std::string *name = findSurplus(stored, wanted))
    return fb::concat("the trainer has no frozen '", *name, "'");
  for (const auto &[name, identity] : wanted.tensors) {
    auto found = stored.tensors.find(name);
    if (isAnonymous(name) || found == stored.tensors.end())
      continue;
    if (found->second.type != identity.type)
      return describeTypes(name, found->second.type, identity.type);
    if (!haveLikeValues(identity, found->second))
      return fb::concat("its frozen '", name,
                        "' has other values than the trainer's");
  }
  if (!stored.isComplete)
    return std::nullopt;
  if (const FrozenIdentity *stranger = mayHaveMore(wanted, stored)
                                           ? findStranger(stored, wanted)
                                           : findStranger(wanted, stored))
    return fb::concat("the loss reads a frozen ", stranger->type,
                      " outside the model, such as a teacher's weight, that "
                      "differs from the saved run's. Restore it first");
  return std::nullopt;
}

} // namespace quipc::storage
