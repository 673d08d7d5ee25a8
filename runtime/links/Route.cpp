#include "links/Route.h"

#include "quipc/Format/Layout.h"
#include "quipc/Format/Message.h"
#include "quipc/Format/Operands.h"

#include <algorithm>
#include <limits>
#include <utility>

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
      else if (fb::isCollective(command->operation.type))
        text += fb::concat(
            " ", part->device, fb::EnumNameOperation(command->operation.type),
            fb::listOperands(command->operation)[0].region.bytes());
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
      return takePart({operation.type, image.address(*reduce->data),
                       image.address(*reduce->data),
                       static_cast<size_t>(fb::elementCount(*reduce->data)),
                       reduce->data->dtype, reduce->combiner});
    if (const fb::AllGatherT *gather = operation.AsAllGather())
      return takePart({operation.type, image.address(*gather->shard),
                       image.address(*gather->whole), gather->shard->bytes(),
                       fb::DType::U8});
    if (const fb::ReduceScatterT *scatter = operation.AsReduceScatter())
      return takePart({operation.type, image.address(*scatter->whole),
                       image.address(*scatter->shard),
                       static_cast<size_t>(fb::elementCount(*scatter->shard)),
                       scatter->shard->dtype});
    if (const fb::AgreeT *agree = operation.AsAgree())
      return {Signal{Action::Agree, withValues(image.address(*agree->votes),
                                               agree->votes->bytes())}};
    return {};
  }

  Moves rollCall(const Program &program) const {
    Link link = withValues(wiring.rollCalls[own.stage].get(), rollCallBytes);
    link.fingerprint = fingerprintOf(*image.artifact, program);
    std::byte *answers = wiring.rollCalls[own.stage].get();
    return {Signal{Action::BeginRollCall, link},
            Collective{fb::Operation::AllReduce, answers, answers,
                       link.valueCount, fb::DType::F64, fb::Combiner::Max},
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

  Moves takePart(const Collective &collective) const {
    return {Signal{Action::BeginCollective, own}, collective,
            Signal{Action::EndCollective, own}};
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
  // An aborted rank runs on with any values. The others must find that out
  // before they agree on the step, and before they report it.
  std::optional<size_t> unconfirmed;
  auto confirm = [&] {
    if (std::optional<size_t> last = std::exchange(unconfirmed, {})) {
      std::ranges::copy(rollCall, std::back_inserter(moves[*last]));
      ++linkCount;
    }
  };
  for (const auto &command : program.parts[device]->commands) {
    if (command->operation.AsAgree())
      confirm();
    if (fb::isCollective(command->operation.type))
      unconfirmed = moves.size();
    linkCount += !moves.emplace_back(router.route(command->operation)).empty();
  }
  confirm();
}

} // namespace quipc::runtime
