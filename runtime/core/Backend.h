// What the core asks of a target. Each target is a shared library of its own.

#ifndef QUIPC_RUNTIME_CORE_BACKEND_H
#define QUIPC_RUNTIME_CORE_BACKEND_H

#include "quipc/Format/Artifact_generated.h"
#include "quipc/Runtime/quipc.h"

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace quipc::runtime {

constexpr std::string_view refreshProgram = "refresh";
constexpr std::string_view stepProgram = "step";

/// One segment's allocation on the device.
using Memory = std::shared_ptr<std::byte>;

/// A verified artifact, with memory for each of its segments.
struct Image {
  std::shared_ptr<const fb::ArtifactT> artifact;
  std::vector<Memory> segments;

  std::byte *address(const fb::Region &region) const {
    return segments[region.segment()].get() + region.offset();
  }
  std::byte *address(const fb::ViewT &view) const {
    return address(*view.region);
  }
  std::byte *address(const fb::TensorT &tensor) const {
    return segments[tensor.segment].get() + tensor.offset;
  }

  /// The only segment of that kind; empty if there is none.
  std::span<std::byte> segment(fb::SegmentKind kind) const {
    for (size_t index = 0; index < segments.size(); ++index)
      if (artifact->segments[index]->kind == kind)
        return {segments[index].get(), artifact->segments[index]->bytes};
    return {};
  }
};

/// A copy to the device.
struct Transfer {
  std::byte *destination;
  const void *source;
  size_t bytes;
  bool fromDevice = false;
};

struct Request {
  size_t program;
  /// Into the Inputs segment.
  std::span<const Transfer> inputs;
  /// From the host: at most the hyperparameters and the Status segment.
  std::span<const Transfer> settings;
  void *stream;
};

/// The end of one run. Usable from any thread, and after its executable.
class Completion {
public:
  virtual ~Completion() = default;

  virtual bool isReady() = 0;
  /// Returns the Status segment as that run left it.
  virtual std::span<const std::byte> wait() = 0;
};

/// An image's programs. Its destructor waits for the runs that it queued.
class Executable {
public:
  virtual ~Executable() = default;

  virtual std::shared_ptr<Completion> run(const Request &request) = 0;
};

/// One trainer's use of a device. It outlives its executables.
class Backend {
public:
  virtual ~Backend() = default;

  /// Zeroed and aligned memory, which may outlive the back end.
  virtual Memory allocate(size_t bytes) = 0;
  /// False if the pointer is known not to be this device's memory.
  virtual bool canAddress(const void *pointer) = 0;
  /// Leaves the image's memory untouched.
  virtual std::unique_ptr<Executable> load(const Image &image) = 0;
};

/// Loads the target's library, which stays loaded.
std::unique_ptr<Backend> openBackend(fb::Target target, int device);

} // namespace quipc::runtime

/// The entry point of a back end's library. The caller owns the result.
extern "C" QUIPC_API quipc::runtime::Backend *quipcCreateBackend(int device);

#endif // QUIPC_RUNTIME_CORE_BACKEND_H
