#include "cuda/Channels.h"

#include <algorithm>
#include <random>

namespace quipc::runtime::cuda {
namespace {

constexpr size_t mostPatternBytes = 64 << 10;
constexpr Seconds longestPatternWait(60);

class Connector {
public:
  Connector(Context &context, const fb::ChannelT &channel)
      : context(context), channel(channel),
        sender(context.gpuOf(channel.sender)),
        receiver(context.gpuOf(channel.receiver)) {}

  Memory connect() {
    quipc_link kind = context.options.link;
    if (kind != QUIPC_LINK_STAGED) {
      // The counters lie there even so.
      stage(sizeof(protocol::Counters));
      if (Memory slots = tryPeer())
        return slots;
      if (kind == QUIPC_LINK_PEER)
        refuse("the receiver cannot read the sender's memory intact");
    }
    return stage(channelBytes(channel));
  }

private:
  [[noreturn]] void refuse(const std::string &reason) const {
    throw Error(QUIPC_DEVICE_ERROR, "the link from ",
                context.supervisor.nameOf(channel.sender), " to ",
                context.supervisor.nameOf(channel.receiver),
                " does not work: ", reason);
  }

  Memory stage(size_t bytes) {
    DeviceScope scope(sender.ordinal);
    Memory slots = allocatePinned(bytes);
    if (!carriesPatterns(slots.get(), bytes))
      refuse("a pattern does not pass through pinned host memory intact");
    return slots;
  }

  Memory tryPeer() {
    bool isNewlyEnabled = false;
    DeviceScope scope(receiver.ordinal);
    if (sender.ordinal != receiver.ordinal) {
      int isPossible = 0;
      check(cudaDeviceCanAccessPeer(&isPossible, receiver.ordinal,
                                    sender.ordinal),
            "query cuda:", receiver.ordinal);
      if (!isPossible)
        return nullptr;
      cudaError_t outcome = cudaDeviceEnablePeerAccess(sender.ordinal, 0);
      isNewlyEnabled = outcome == cudaSuccess;
      if (!isNewlyEnabled)
        cudaGetLastError();
      if (outcome == cudaErrorTooManyPeers)
        return nullptr;
      if (outcome != cudaErrorPeerAccessAlreadyEnabled)
        check(outcome, "let cuda:", receiver.ordinal,
              " read cuda:", sender.ordinal);
    }
    Memory slots = allocateOn(sender, channelBytes(channel));
    if (carriesPatterns(slots.get(), channelBytes(channel)))
      return slots;
    // Or else the copies of CUDA's other users would take the broken way.
    if (isNewlyEnabled)
      check(cudaDeviceDisablePeerAccess(sender.ordinal), "end peer access");
    return nullptr;
  }

  /// A broken link may hang a copy instead of damaging it.
  void awaitPattern(cudaStream_t stream) const {
    Seconds patience = std::min(context.options.timeout, longestPatternWait);
    cudaError_t state = cudaSuccess;
    if (pollUntil(deadlineIn(patience), [&] {
          return (state = cudaStreamQuery(stream)) != cudaErrorNotReady;
        }))
      return check(state, "test a link");
    abandonDevices();
    refuse(fb::concat(
        "a copy across it has not ended after ", patience.count(),
        " s. Start again with QUIPC_LINK=staged, which makes no peer copy"));
  }

  static Memory allocateOn(const Gpu &gpu, size_t bytes) {
    DeviceScope scope(gpu.ordinal);
    return allocateOnDevice(bytes);
  }

  /// The second pattern shows a receiver that reads a stale copy.
  bool carriesPatterns(std::byte *slot, size_t room) {
    size_t bytes = std::min(room, mostPatternBytes);
    Memory outgoing = allocateOn(sender, bytes);
    Memory incoming = allocateOn(receiver, bytes);
    std::vector<uint8_t> pattern(bytes), arrived(bytes);
    // An earlier test may have left its pattern in this memory.
    std::minstd_rand random(Clock::now().time_since_epoch().count());
    for (int round = 0; round < 2; ++round) {
      std::ranges::generate(pattern, std::ref(random));
      {
        DeviceScope scope(sender.ordinal);
        cudaStream_t stream = sender.stream.get();
        copyAndWait(outgoing.get(), pattern.data(), bytes, stream);
        sender.getServices().copy({slot, outgoing.get(), bytes}, stream);
        awaitPattern(stream);
      }
      DeviceScope scope(receiver.ordinal);
      cudaStream_t stream = receiver.stream.get();
      receiver.getServices().copy({incoming.get(), slot, bytes}, stream);
      awaitPattern(stream);
      copyAndWait(arrived.data(), incoming.get(), bytes, stream);
      if (arrived != pattern)
        return false;
    }
    return true;
  }

  Context &context;
  const fb::ChannelT &channel;
  Gpu &sender, &receiver;
};

} // namespace

Channels::Channels(Context &context, const fb::ArtifactT &artifact) {
  wiring.board = &context.supervisor.getBoard();
  if (size_t count = artifact.channels.size()) {
    DeviceScope scope(context.options.ordinals[0]);
    counters = allocatePinned(count * sizeof(protocol::Counters));
    wiring.counters = new (counters.get()) protocol::Counters[count]{};
  }
  for (const auto &channel : artifact.channels)
    wiring.slots.push_back(Connector(context, *channel).connect());
  if (artifact.ranks == 1)
    return;
  for (int ordinal : context.options.ordinals) {
    DeviceScope scope(ordinal);
    wiring.rollCalls.push_back(allocateOnDevice(rollCallBytes));
  }
}

} // namespace quipc::runtime::cuda
