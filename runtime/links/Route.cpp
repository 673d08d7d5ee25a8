#include "links/Route.h"

#include "quipc/Format/Layout.h"
#include "quipc/Format/Message.h"

#include <algorithm>
#include <limits>

namespace quipc::runtime {
namespace {

using protocol::Action;
using protocol::Link;

static_assert(protocol::stageLimit == fb::mostDevices);
static_assert(protocol::voteLimit == fb::mostVotes);

size_t slotBytes(const fb::ChannelT &channel) {
  return fb::alignUp(channel.bytes);
}

/// Equal for ranks that run the same collectives on the same parameters.
double fingerprintOf(const fb::ArtifactT &artifact, const Program &program) {
  std::string text = program.name;
  for (const auto &tensor : artifact.tensors)
    if (tensor->role == fb::Role::Parameter)
      text += fb::concat(" ", tensor->name, fb::listText(tensor->shape));
  for (const fb::ProgramT *part : program.parts)
    for (const auto &command : part->commands)
      if (const fb::AllReduceT *reduce = command->operation.AsAllReduce())
        text += fb::concat(" ", part->device,
                           fb::EnumNameCombiner(reduce->combiner),
                           fb::EnumNameDType(reduce->data->dtype),
                           fb::listText(reduce->data->shape));
  constexpr int spareBits = 64 - std::numeric_limits<double>::digits;
  return static_cast<double>(std::hash<std::string>()(text) >> spareBits);
}

class Router {
public:
  Router(const Image &image, size_t device, const Wiring &wiring)
      : image(image), wiring(wiring),
        messages(image.artifact->channels.size()) {
    own.board = wiring.board;
    own.stage = device;
    own.stages = image.artifact->devices;
  }

  Moves route(const fb::OperationUnion &operation) {
    if (const fb::SendT *send = operation.AsSend())
      return route(*send);
    if (const fb::ReceiveT *receive = operation.AsReceive())
      return route(*receive);
    if (const fb::AllReduceT *reduce = operation.AsAllReduce())
      return route(*reduce);
    if (const fb::AgreeT *agree = operation.AsAgree())
      return {Signal{Action::Agree, withValues(image.address(*agree->votes),
                                               agree->votes->bytes())}};
    return {};
  }

  Moves rollCall(const Program &program) const {
    Link link = withValues(wiring.rollCalls[own.stage].get(), rollCallBytes);
    link.fingerprint = fingerprintOf(*image.artifact, program);
    return {Signal{Action::BeginRollCall, link},
            Reduction{link.values, link.valueCount, fb::DType::F64,
                      fb::Combiner::Max},
            Signal{Action::EndRollCall, link}};
  }

private:
  Link withValues(std::byte *values, size_t bytes) const {
    Link link = own;
    link.values = reinterpret_cast<double *>(values);
    link.valueCount = bytes / sizeof(double);
    return link;
  }

  Link over(size_t channel, size_t peer) const {
    Link link = own;
    link.counters = wiring.counters + channel;
    link.peer = peer;
    return link;
  }

  /// Every run starts at the first slot, so that a graph can hold its address.
  std::byte *takeSlot(size_t index) {
    const fb::ChannelT &channel = *image.artifact->channels[index];
    return wiring.slots[index].get() +
           messages[index]++ % channel.slots * slotBytes(channel);
  }

  Moves route(const fb::SendT &send) {
    const fb::ChannelT &channel = *image.artifact->channels[send.channel];
    Link link = over(send.channel, channel.receiver);
    size_t earlier = messages[send.channel];
    // The first message waits for all those of the previous run, after which
    // the other slots are free as well.
    link.backlog = earlier == 0 ? 0 : channel.slots - 1;
    Moves moves;
    if (earlier == 0 || earlier >= channel.slots)
      moves.emplace_back(Signal{Action::AwaitSlot, link});
    moves.emplace_back(Copy{takeSlot(send.channel), image.address(*send.data),
                            send.data->bytes()});
    moves.emplace_back(Signal{Action::PostMessage, link});
    return moves;
  }

  Moves route(const fb::ReceiveT &receive) {
    Link link = over(receive.channel,
                     image.artifact->channels[receive.channel]->sender);
    return {Signal{Action::AwaitMessage, link},
            Copy{image.address(*receive.data), takeSlot(receive.channel),
                 receive.data->bytes()},
            Signal{Action::FreeSlot, link}};
  }

  Moves route(const fb::AllReduceT &reduce) const {
    const fb::ViewT &data = *reduce.data;
    return {Signal{Action::BeginAllReduce, own},
            Reduction{image.address(data),
                      static_cast<size_t>(fb::elementCount(data)), data.dtype,
                      reduce.combiner},
            Signal{Action::EndAllReduce, own}};
  }

  const Image &image;
  const Wiring &wiring;
  Link own{};
  /// So far, on each channel.
  std::vector<size_t> messages;
};

} // namespace

size_t channelBytes(const fb::ChannelT &channel) {
  return channel.slots * slotBytes(channel);
}

Route::Route(const Image &image, const Program &program, size_t device,
             const Wiring &wiring) {
  Router router(image, device, wiring);
  if (image.artifact->ranks > 1 && program.name != refreshProgram) {
    rollCall = router.rollCall(program);
    ++linkCount;
  }
  std::optional<size_t> lastReduction;
  for (const auto &command : program.parts[device]->commands) {
    if (command->operation.AsAllReduce())
      lastReduction = moves.size();
    linkCount += !moves.emplace_back(router.route(command->operation)).empty();
  }
  // An aborted rank runs on with any values, and the others must not learn
  // them.
  if (lastReduction) {
    std::ranges::copy(rollCall, std::back_inserter(moves[*lastReduction]));
    ++linkCount;
  }
}

} // namespace quipc::runtime
