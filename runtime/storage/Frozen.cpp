#include "storage/Frozen.h"

#include "quipc/Format/Message.h"

#include <cstring>

namespace quipc::storage {
namespace {

// Stored checkpoints depend on which elements these two pick.
constexpr size_t windows = 4;
constexpr size_t windowElements = 8;
/// In units of the last place of an f32 or f64.
constexpr uint64_t roundingSlack = 16;

/// Each export makes and numbers its own literals.
bool isLiteral(const std::string &name) {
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

bool haveLikeValues(const FrozenSample &lhs, const FrozenSample &rhs) {
  if (lhs.elements.size() != rhs.elements.size())
    return false;
  bool isWide = lhs.type.starts_with("F32") || lhs.type.starts_with("F64");
  size_t unlike = 0;
  for (size_t index = 0; index < lhs.elements.size(); ++index) {
    auto [low, high] = std::minmax(lhs.elements[index], rhs.elements[index]);
    unlike += high - low > (isWide ? roundingSlack : 0);
  }
  // A narrow value that was rounded the other way is rare.
  return unlike <= lhs.elements.size() / 16;
}

/// A tensor that `other` lacks, unless evaluation alone may account for it.
const std::string *findSurplus(const FrozenSamples &samples,
                               const FrozenSamples &other) {
  if (samples.evaluates && !other.evaluates)
    return nullptr;
  for (const auto &[name, sample] : samples.tensors)
    if (!other.tensors.contains(name))
      return &name;
  return nullptr;
}

} // namespace

FrozenSamples sampleFrozenTensors(quipc_trainer *trainer) {
  FrozenSamples samples;
  const quipc_artifact *artifact = quipc_trainer_artifact(trainer);
  for (size_t index = 0;
       const char *name = quipc_artifact_program_name(artifact, index); ++index)
    samples.evaluates |= std::string_view(name).starts_with("evaluate");
  for (const auto &[name, tensor] : findTensors(trainer, {QUIPC_ROLE_FROZEN}))
    if (!isLiteral(name))
      samples.tensors[name] = {tensor.type.text(), sampleElements(tensor)};
  return samples;
}

std::optional<std::string> findMismatch(const FrozenSamples &wanted,
                                        const FrozenSamples &stored) {
  if (const std::string *name = findSurplus(wanted, stored))
    return fb::concat("its model has no frozen '", *name, "'");
  if (const std::string *name = findSurplus(stored, wanted))
    return fb::concat("the trainer has no frozen '", *name, "'");
  for (const auto &[name, sample] : wanted.tensors) {
    auto found = stored.tensors.find(name);
    if (found == stored.tensors.end())
      continue;
    if (found->second.type != sample.type)
      return describeTypes(name, found->second.type, sample.type);
    if (!haveLikeValues(found->second, sample))
      return fb::concat("its frozen '", name,
                        "' has other values than the trainer's");
  }
  return std::nullopt;
}

} // namespace quipc::storage
