// What the core asks of a target. Each target is a shared library of its own.

#ifndef QUIPC_RUNTIME_CORE_BACKEND_H
#define QUIPC_RUNTIME_CORE_BACKEND_H

#include "core/Catalog.h"
#include "core/Options.h"

#include <cstddef>
#include <cstring>
#include <span>

namespace quipc::runtime {

/// One segment's allocation on its device.
using Memory = std::shared_ptr<std::byte>;

/// A verified artifact, with memory for each of its segments.
struct Image {
  std::shared_ptr<const Catalog> catalog;
  /// The catalog's.
  const fb::ArtifactT *artifact = nullptr;
  std::vector<Memory> segments;

  std::byte *address(const fb::Region &region) const {
    return segments[region.segment()].get() + region.offset();
  }
  std::byte *address(const fb::ViewT &view) const {
    return address(*view.region);
  }
  std::byte *address(const fb::LaunchT &launch,
                     const fb::Pointer &pointer) const {
    return address(launch.operands[pointer.operand()]) + pointer.offset();
  }
  /// The launch's struct of arguments, with its pointers filled in.
  std::vector<uint8_t> fillPointers(const fb::LaunchT &launch) const {
    std::vector<uint8_t> bytes = launch.arguments->bytes;
    for (const fb::Pointer &pointer : launch.arguments->pointers) {
      std::byte *target = address(launch, pointer);
      std::memcpy(&bytes[pointer.at()], static_cast<const void *>(&target),
                  sizeof(target));
    }
    return bytes;
  }
  std::byte *address(const fb::TensorT &tensor) const {
    return segments[tensor.segment].get() + tensor.offset;
  }

  const fb::SegmentT &segmentOf(const fb::TensorT &tensor) const {
    return *artifact->segments[tensor.segment];
  }

  /// The device's only segment of that kind; empty if there is none.
  std::span<std::byte> segment(fb::SegmentKind kind, size_t device,
                               fb::Space space = fb::Space::Device) const {
    for (size_t index = 0; index < segments.size(); ++index) {
      const fb::SegmentT &segment = *artifact->segments[index];
      if (segment.kind == kind && segment.device == device &&
          segment.space == space)
        return {segments[index].get(), segment.bytes};
    }
    return {};
  }
};

constexpr int onHost = -1;

/// A copy to a device.
struct Transfer {
  std::byte *destination;
  const void *source;
  size_t bytes;
  /// Where the source lies, and for a GPU, the stream that orders it.
  int ordinal = onHost;
  void *stream = nullptr;
};

/// What one device is given for a run.
struct Delivery {
  /// Into the Inputs segment.
  std::vector<Transfer> inputs;
  /// From the host: at most the hyperparameters and the Status segment.
  std::vector<Transfer> settings;
  void *stream = nullptr;
};

struct Request {
  const Program &program;
  std::span<const Delivery> deliveries;
};

/// Each device's Status segment as a run left it.
using Statuses = std::vector<std::vector<std::byte>>;

struct Duration {
  /// A command that is no choice, or a step of the alternative that ran.
  const fb::CommandT *step;
  double seconds;
};
/// For each device, in the program's order.
using Durations = std::vector<std::vector<Duration>>;

/// The end of one run. Usable from any thread, and after its executable.
class Completion {
public:
  virtual ~Completion() = default;

  /// Whether the outcome is known by then.
  virtual bool waitUntil(Deadline deadline) = 0;
  /// Waits, and throws if the run failed.
  virtual const Statuses &getStatuses() = 0;
};

/// An image's programs. Its destructor waits for the runs that it queued.
class Executable {
public:
  virtual ~Executable() = default;

  /// Whether, by then, a run can be queued without waiting for earlier ones.
  virtual bool waitForRoom(const Request &request, Deadline deadline) = 0;
  virtual std::shared_ptr<Completion> run(const Request &request) = 0;
  /// Runs the program several times, and returns when that is done.
  virtual std::vector<Durations> time(const Request &request, size_t runs) = 0;
  /// Whether all runs have ended by then.
  virtual bool waitUntilIdle(Deadline deadline) = 0;
};

class Supervisor;

/// One trainer's use of its devices. It outlives its executables.
class Backend {
public:
  virtual ~Backend() = default;

  /// Zeroed and aligned memory, which may outlive the back end.
  virtual Memory allocate(const fb::SegmentT &segment) = 0;
  /// The ordinal of the device whose memory this is, or else `onHost`.
  virtual int findOrdinal(const void *pointer) = 0;
  /// Copies between the host and that device, and waits for the copy.
  virtual void copy(size_t device, void *destination, const void *source,
                    size_t bytes) = 0;
  /// Waits for what the caller has queued on its stream.
  virtual void synchronize(size_t device, void *stream) = 0;
  /// Changes nothing that outlasts a run in the image's memory.
  virtual std::unique_ptr<Executable> load(const Image &image) = 0;
  virtual Supervisor &getSupervisor() = 0;
};

/// These load the target's library, which stays loaded.
std::unique_ptr<Backend> openBackend(const Options &options);
NcclId createNcclId();

} // namespace quipc::runtime

/// The entry point of a back end's library. The caller owns the result.
extern "C" QUIPC_API quipc::runtime::Backend *
quipcCreateBackend(const quipc::runtime::Options &options);
/// The CUDA back end's second entry point.
extern "C" QUIPC_API void quipcCreateNcclId(quipc::runtime::NcclId &id);

#endif // QUIPC_RUNTIME_CORE_BACKEND_H
