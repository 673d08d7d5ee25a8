#include "core/Placement.h"

#include "core/Error.h"
#include "quipc/Format/Layout.h"

#include <map>
#include <set>

namespace quipc::runtime {
namespace {

constexpr size_t lentAlignment = 16;

constexpr size_t copiedAtOnce = size_t{16} << 20;

using Identity = std::tuple<fb::Role, std::string_view, size_t>;

Identity identityOf(const Image &image, const fb::TensorT &tensor) {
  return {tensor.role, tensor.name, image.segmentOf(tensor).device};
}

fb::SegmentKind segmentKind(const Image &image, const fb::TensorT &tensor) {
  return image.segmentOf(tensor).kind;
}

bool outlastsReload(fb::SegmentKind kind) {
  return kind == fb::SegmentKind::State || kind == fb::SegmentKind::Module;
}

bool haveSameType(const fb::TensorT &lhs, const fb::TensorT &rhs) {
  return lhs.dtype == rhs.dtype && lhs.shape == rhs.shape &&
         lhs.shard_elements == rhs.shard_elements &&
         lhs.first_element == rhs.first_element;
}

void requireStateWithin(const Image &image, const Image &other) {
  std::map<Identity, const fb::TensorT *> others;
  for (const auto &tensor : other.artifact->tensors)
    if (segmentKind(other, *tensor) == fb::SegmentKind::State)
      others[identityOf(other, *tensor)] = tensor.get();

  for (const auto &tensor : image.artifact->tensors) {
    if (segmentKind(image, *tensor) != fb::SegmentKind::State)
      continue;
    const fb::TensorT *match = others[identityOf(image, *tensor)];
    requireSameState(match && haveSameType(*match, *tensor) &&
                         match->offset == tensor->offset &&
                         other.segmentOf(*match).space ==
                             image.segmentOf(*tensor).space,
                     "the artifacts' state differs at ",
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
      if (held.kind != wanted.kind || held.device != wanted.device ||
          held.space != wanted.space || held.kind != fb::SegmentKind::State)
        continue;
      requireSameState(held.bytes == wanted.bytes,
                       "the artifacts' state differs in size");
      image.segments[index] = previous.segments[old];
    }
  }
}

/// Visits each module tensor with each of its replicas in the previous image.
template <typename Visit>
void forEachPredecessor(const Image &image, const Image &previous,
                        const Visit &visit) {
  std::multimap<std::string_view, const fb::TensorT *> held;
  for (const auto &tensor : previous.artifact->tensors)
    if (segmentKind(previous, *tensor) == fb::SegmentKind::Module)
      held.emplace(tensor->name, tensor.get());
  for (const auto &tensor : image.artifact->tensors)
    if (segmentKind(image, *tensor) == fb::SegmentKind::Module)
      for (auto [match, end] = held.equal_range(tensor->name); match != end;
           ++match)
        visit(*tensor, *match->second);
}

void keepModuleTensors(Image &image, const Image &previous) {
  forEachPredecessor(
      image, previous, [&](const fb::TensorT &tensor, const fb::TensorT &old) {
        requireSameState(haveSameType(old, tensor), "'", tensor.name,
                         "' has changed its type or shape");
        if (image.segmentOf(tensor).device == previous.segmentOf(old).device)
          image.segments[tensor.segment] = previous.segments[old.segment];
      });
}

/// Goes through the host, which needs no working link.
void copyTensor(const Image &from, const fb::TensorT &source, const Image &to,
                const fb::TensorT &destination, Backend &backend) {
  if (from.address(source) == to.address(destination))
    return;
  size_t bytes = fb::storedBytes(source);
  std::vector<std::byte> buffer(std::min(bytes, copiedAtOnce));
  for (size_t offset = 0; offset < bytes; offset += buffer.size()) {
    size_t part = std::min(buffer.size(), bytes - offset);
    backend.copy(from.segmentOf(source).device, buffer.data(),
                 from.address(source) + offset, part);
    backend.copy(to.segmentOf(destination).device,
                 to.address(destination) + offset, buffer.data(), part);
  }
}

/// Whether the caller may have written it.
bool isGiven(const Image &image, const fb::TensorT &tensor) {
  return outlastsReload(segmentKind(image, tensor)) &&
         tensor.role != fb::Role::Gradient &&
         tensor.role != fb::Role::WorkingCopy &&
         tensor.role != fb::Role::Internal;
}

void borrow(Image &image, void *const *lent, const Options &options,
            Backend &backend) {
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
    requireArgument(backend.findOrdinal(lent[index]) ==
                        options.ordinals[image.segmentOf(tensor).device],
                    "the memory lent for '", tensor.name,
                    "' is not on that tensor's device");
    image.segments[tensor.segment] =
        Memory(static_cast<std::byte *>(lent[index]), [](std::byte *) {});
  }
}

} // namespace

Image placeSegments(const std::shared_ptr<const Catalog> &catalog,
                    void *const *lent, const Image *previous,
                    const Options &options, Backend &backend) {
  Image image{catalog, catalog->artifact.get(), {}};
  image.segments.resize(image.artifact->segments.size());
  if (previous) {
    keepState(image, *previous);
    keepModuleTensors(image, *previous);
  }
  if (lent)
    borrow(image, lent, options, backend);
  return image;
}

void releaseScratch(Image &image) {
  for (size_t index = 0; index < image.segments.size(); ++index)
    if (!outlastsReload(image.artifact->segments[index]->kind))
      image.segments[index].reset();
}

void allocateMissing(Image &image, const Image *previous, Backend &backend) {
  std::set<size_t> blank;
  for (size_t index = 0; index < image.segments.size(); ++index) {
    if (image.segments[index])
      continue;
    const fb::SegmentT &segment = *image.artifact->segments[index];
    image.segments[index] = backend.allocate(segment);
    blank.insert(index);
  }
  if (previous)
    forEachPredecessor(image, *previous,
                       [&](const fb::TensorT &tensor, const fb::TensorT &old) {
                         if (blank.erase(tensor.segment))
                           copyTensor(*previous, old, image, tensor, backend);
                       });
}

void fillReplicas(const Image &image, Backend &backend) {
  const auto &tensors = image.artifact->tensors;
  for (size_t index = 0; index < tensors.size(); ++index)
    if (isGiven(image, *tensors[index]))
      copyTensor(image, *tensors[image.catalog->firstReplica[index]], image,
                 *tensors[index], backend);
}

Snapshot::Snapshot(const Image &image, Backend &backend) {
  auto save = [&](size_t device, std::byte *address, size_t bytes) {
    parts.push_back({device, address, std::vector<std::byte>(bytes)});
    backend.copy(device, parts.back().contents.data(), address, bytes);
  };
  for (size_t device = 0; device < image.artifact->devices; ++device) {
    for (fb::Space space : fb::EnumValuesSpace()) {
      std::span state = image.segment(fb::SegmentKind::State, device, space);
      save(device, state.data(), state.size());
    }
  }
  for (const auto &tensor : image.artifact->tensors)
    if (tensor->role == fb::Role::Buffer)
      save(image.segmentOf(*tensor).device, image.address(*tensor),
           fb::tensorBytes(*tensor));
}

void Snapshot::restore(Backend &backend) const {
  for (const Part &part : parts)
    backend.copy(part.device, part.address, part.contents.data(),
                 part.contents.size());
}

} // namespace quipc::runtime
