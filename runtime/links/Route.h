// Turns a program's link commands into actions of the protocol and copies,
// which each target then carries out in its own way.

#ifndef QUIPC_RUNTIME_LINKS_ROUTE_H
#define QUIPC_RUNTIME_LINKS_ROUTE_H

#include "core/Backend.h"
#include "links/Copy.h"
#include "links/Protocol.h"

#include <variant>

namespace quipc::runtime {

struct Signal {
  protocol::Action action;
  protocol::Link link;
};

/// What the same device of all ranks does together.
struct Collective {
  /// AllReduce, AllGather or ReduceScatter.
  fb::Operation kind;
  const std::byte *source;
  std::byte *destination;
  /// The elements of the shorter of the two.
  size_t count;
  fb::DType dtype;
  fb::Combiner combiner = fb::Combiner::Sum;
};

using Move = std::variant<Signal, Copy, Collective>;
/// To be made one after another.
using Moves = std::vector<Move>;

/// The memory that an executable's links work on.
struct Wiring {
  protocol::Board *board = nullptr;
  /// Zeroed. One for each channel, as are `slots`.
  protocol::Counters *counters = nullptr;
  std::vector<Memory> slots;
  /// With several ranks: `rollCallBytes` on each device.
  std::vector<Memory> rollCalls;
};

constexpr size_t rollCallBytes = 2 * sizeof(double);

/// The room for all of a channel's slots.
size_t channelBytes(const fb::ChannelT &channel);

/// The links of one device's part of a program.
struct Route {
  Route(const Image &image, const Program &program, size_t device,
        const Wiring &wiring);

  /// Comes before all links, and checks that the ranks run the same program.
  Moves rollCall;
  /// For each command; empty unless it is a link.
  std::vector<Moves> moves;
  /// What a run adds to the stage's `passed`.
  protocol::Word linkCount = 0;
};

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_LINKS_ROUTE_H
