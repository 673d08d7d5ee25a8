#include "core/Placement.h"

#include "core/Error.h"

#include <map>

namespace quipc::runtime {
namespace {

constexpr size_t lentAlignment = 16;

using Identity = std::pair<fb::Role, std::string_view>;

fb::SegmentKind segmentKind(const Image &image, const fb::TensorT &tensor) {
  return image.artifact->segments[tensor.segment]->kind;
}

bool haveSameType(const fb::TensorT &lhs, const fb::TensorT &rhs) {
  return lhs.dtype == rhs.dtype && lhs.shape == rhs.shape;
}

void requireStateWithin(const Image &image, const Image &other) {
  std::map<Identity, const fb::TensorT *> others;
  for (const auto &tensor : other.artifact->tensors)
    if (segmentKind(other, *tensor) == fb::SegmentKind::State)
      others[{tensor->role, tensor->name}] = tensor.get();

  for (const auto &tensor : image.artifact->tensors) {
    if (segmentKind(image, *tensor) != fb::SegmentKind::State)
      continue;
    const fb::TensorT *match = others[{tensor->role, tensor->name}];
    requireArgument(match && haveSameType(*match, *tensor) &&
                        match->offset == tensor->offset,
                    "cannot reload: the artifacts' state differs at ",
                    fb::EnumNameRole(tensor->role), " '", tensor->name, "'");
  }
}

void keepState(Image &image, const Image &previous) {
  requireStateWithin(image, previous);
  requireStateWithin(previous, image);
  for (size_t index = 0; index < image.segments.size(); ++index) {
    const fb::SegmentT &wanted = *image.artifact->segments[index];
    for (size_t old = 0; old < previous.segments.size(); ++old) {
      const fb::SegmentT &held = *previous.artifact->segments[old];
      if (held.kind != wanted.kind || held.kind != fb::SegmentKind::State)
        continue;
      requireArgument(held.bytes == wanted.bytes,
                      "cannot reload: the artifacts' state differs in size");
      image.segments[index] = previous.segments[old];
    }
  }
}

void keepModuleTensors(Image &image, const Image &previous) {
  std::map<std::string_view, const fb::TensorT *> held;
  for (const auto &tensor : previous.artifact->tensors)
    if (segmentKind(previous, *tensor) == fb::SegmentKind::Module)
      held[tensor->name] = tensor.get();

  for (const auto &tensor : image.artifact->tensors) {
    const fb::TensorT *match = held[tensor->name];
    if (!match || segmentKind(image, *tensor) != fb::SegmentKind::Module)
      continue;
    requireArgument(haveSameType(*match, *tensor), "cannot reload: '",
                    tensor->name, "' has changed its type or shape");
    image.segments[tensor->segment] = previous.segments[match->segment];
  }
}

void borrow(Image &image, void *const *lent, Backend &backend) {
  for (size_t index = 0; index < image.artifact->tensors.size(); ++index) {
    const fb::TensorT &tensor = *image.artifact->tensors[index];
    if (!lent[index])
      continue;
    requireArgument(segmentKind(image, tensor) == fb::SegmentKind::Module,
                    "memory cannot be lent for ", fb::EnumNameRole(tensor.role),
                    " '", tensor.name,
                    "', only for frozen tensors and buffers");
    if (image.segments[tensor.segment])
      continue;
    requireArgument(reinterpret_cast<uintptr_t>(lent[index]) % lentAlignment ==
                        0,
                    "the memory lent for '", tensor.name,
                    "' is not aligned to ", lentAlignment, " bytes");
    requireArgument(backend.canAddress(lent[index]), "the memory lent for '",
                    tensor.name, "' is not on the trainer's device");
    image.segments[tensor.segment] =
        Memory(static_cast<std::byte *>(lent[index]), [](std::byte *) {});
  }
}

} // namespace

Image placeSegments(std::shared_ptr<const fb::ArtifactT> artifact,
                    void *const *lent, const Image *previous,
                    Backend &backend) {
  Image image{std::move(artifact), {}};
  image.segments.resize(image.artifact->segments.size());
  if (previous) {
    keepState(image, *previous);
    keepModuleTensors(image, *previous);
  }
  if (lent)
    borrow(image, lent, backend);
  return image;
}

void releaseScratch(Image &image) {
  for (size_t index = 0; index < image.segments.size(); ++index) {
    fb::SegmentKind kind = image.artifact->segments[index]->kind;
    if (kind != fb::SegmentKind::State && kind != fb::SegmentKind::Module)
      image.segments[index].reset();
  }
}

void allocateMissing(Image &image, Backend &backend) {
  for (size_t index = 0; index < image.segments.size(); ++index)
    if (!image.segments[index])
      image.segments[index] =
          backend.allocate(image.artifact->segments[index]->bytes);
}

} // namespace quipc::runtime
