// How devices wait for each other. The CPU target's threads run this text, and
// so do the CUDA target's kernels, for which NVRTC compiles it.
//
// All words lie in host memory and only loads and stores touch them, because
// PCIe has no atomics. Each has one writer, but for the alarm and its finding.

#ifndef QUIPC_RUNTIME_LINKS_PROTOCOL_H
#define QUIPC_RUNTIME_LINKS_PROTOCOL_H

#ifndef __CUDACC_RTC__
#include <atomic>
#include <climits>
#include <cmath>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace quipc::runtime::protocol {

using Word = unsigned long long;

constexpr unsigned stageLimit = 64, voteLimit = 8;

enum Alarm : Word {
  Running,
  /// Waits end, and no further step is applied.
  Aborted,
  /// Even a vote that was promised is no longer waited for.
  Abandoned
};

enum Wait : Word { Nothing, ForSlot, ForMessage, ForVote, ForRanks };

/// What a roll call found among the other ranks.
enum Finding : Word { InStep, OtherProgram, OtherAborted };

struct alignas(128) Stage {
  /// A `Wait`, times `stageLimit`, plus the stage that is waited for.
  Word waiting;
  /// The links that this stage has got through unharmed.
  Word passed;
  /// The last ballots in which it may still vote, and has voted.
  Word promised, voted;

  /// A stage is never more than one ballot ahead of another.
  double votes[2][voteLimit];
  /// Set from an agreement to the next roll call that all ranks pass. Only in
  /// between can a gather that has failed reach the weights.
  Word unconfirmed;
};

struct Board {
  Word alarm, finding;
  /// Wakes the host's sleeping threads.
  unsigned changes;
  Stage stages[stageLimit];
};

/// A channel's messages so far.
struct Counters {
  alignas(64) Word sent;
  alignas(64) Word received;
};

enum class Action : unsigned {
  AwaitSlot,
  PostMessage,
  AwaitMessage,
  FreeSlot,
  BeginCollective,
  EndCollective,
  BeginRollCall,
  EndRollCall,
  Agree
};

/// The operands of a link's actions.
struct Link {
  Board *board;
  unsigned stage, stages;

  Counters *counters;
  unsigned peer;
  /// The unread messages that a sender may find without losing its slot.
  unsigned backlog;

  /// The votes, or two numbers for a roll call; in the stage's own memory.
  double *values;
  unsigned valueCount;
  double fingerprint;
};

#ifdef __CUDACC_RTC__

inline Word load(const Word &word) {
  Word value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];"
               : "=l"(value)
               : "l"(&word)
               : "memory");
  return value;
}

inline void store(Word &word, Word value) {
  asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(&word), "l"(value)
               : "memory");
}

inline void publish(Board &, Word &word, Word value) { store(word, value); }

inline double notANumber() { return nan(""); }

inline void fence() { asm volatile("fence.sc.sys;" ::: "memory"); }

template <typename Condition>
void sleepUntil(Board &, const Condition &condition) {
  while (!condition())
    __nanosleep(1000);
}

#else

inline Word load(Word &word) { return std::atomic_ref(word).load(); }

inline void store(Word &word, Word value) {
  std::atomic_ref(word).store(value);
}

/// A store that another stage may be waiting for.
inline void publish(Board &board, Word &word, Word value) {
  store(word, value);
  ++std::atomic_ref(board.changes);
  syscall(SYS_futex, &board.changes, FUTEX_WAKE_PRIVATE, INT_MAX);
}

inline double notANumber() { return NAN; }

/// The host's loads and stores are sequentially consistent already.
inline void fence() {}

template <typename Condition>
void sleepUntil(Board &board, const Condition &condition) {
  for (;;) {
    unsigned seen = std::atomic_ref(board.changes);
    if (condition())
      return;
    syscall(SYS_futex, &board.changes, FUTEX_WAIT_PRIVATE, seen, nullptr);
  }
}

#endif

inline bool isAborted(Board &board) { return load(board.alarm) != Running; }

inline Stage &ownStage(const Link &link) {
  return link.board->stages[link.stage];
}

/// Tells the supervisor what the stage waits for while it does.
template <typename Condition>
void await(const Link &link, Wait wait, unsigned peer,
           const Condition &condition) {
  if (condition())
    return;
  store(ownStage(link).waiting, wait * stageLimit + peer);
  sleepUntil(*link.board, condition);
  store(ownStage(link).waiting, Nothing);
}

inline void countPassed(const Link &link) {
  store(ownStage(link).passed, load(ownStage(link).passed) + 1);
}

inline void countUnlessAborted(const Link &link) {
  if (!isAborted(*link.board))
    countPassed(link);
}

inline void advance(const Link &link, Word &counter) {
  publish(*link.board, counter, load(counter) + 1);
  countUnlessAborted(link);
}

/// A stage promises before it looks at the alarm. So whoever sees the alarm and
/// then no promise knows that this vote will never come.
inline bool castVote(const Link &link, Word ballot) {
  Stage &own = ownStage(link);
  store(own.promised, ballot);
  fence();
  if (isAborted(*link.board)) {
    publish(*link.board, own.promised, ballot - 1);
    return false;
  }
  for (unsigned index = 0; index < link.valueCount; ++index)
    own.votes[ballot % 2][index] = link.values[index];
  publish(*link.board, own.voted, ballot);
  return true;
}

inline bool awaitVote(const Link &link, unsigned peer, Word ballot) {
  Stage &other = link.board->stages[peer];
  await(link, ForVote, peer, [&] {
    if (load(other.voted) >= ballot)
      return true;
    Word alarm = load(link.board->alarm);
    if (alarm != Aborted)
      return alarm == Abandoned;
    fence();
    return load(other.promised) < ballot;
  });
  return load(other.voted) >= ballot;
}

/// Every stage gets the sums if all have voted, and else every stage gets NaN.
inline void agree(const Link &link) {
  Word ballot = load(ownStage(link).voted) + 1;
  bool carried = castVote(link, ballot);
  for (unsigned peer = 0; carried && peer < link.stages; ++peer)
    carried = awaitVote(link, peer, ballot);

  for (unsigned index = 0; index < link.valueCount; ++index) {
    double sum = 0;
    for (unsigned peer = 0; carried && peer < link.stages; ++peer)
      sum += link.board->stages[peer].votes[ballot % 2][index];
    link.values[index] = carried ? sum : notANumber();
  }
  if (carried) {
    store(ownStage(link).unconfirmed, 1);
    countPassed(link);
  }
}

/// The ranks take the maxima of two numbers, which give the largest and the
/// least fingerprint. A rank that is aborted answers with one above them all.
constexpr double spoiled = 1e300;

inline void answerRollCall(const Link &link) {
  link.values[0] = link.fingerprint;
  // A difference that another stage has found must reach the others as one.
  if (isAborted(*link.board))
    link.values[0] =
        load(link.board->finding) == OtherProgram ? 2 * spoiled : spoiled;
  link.values[1] = -link.fingerprint;
}

inline void judgeRollCall(const Link &link) {
  if (link.values[0] == -link.values[1] || isAborted(*link.board))
    return;
  store(link.board->finding,
        link.values[0] == spoiled ? OtherAborted : OtherProgram);
  publish(*link.board, link.board->alarm, Aborted);
}

inline void perform(Action action, const Link &link) {
  Board &board = *link.board;
  switch (action) {
  case Action::AwaitSlot: {
    Word sent = load(link.counters->sent);
    return await(link, ForSlot, link.peer, [&] {
      return load(link.counters->received) + link.backlog >= sent ||
             isAborted(board);
    });
  }
  case Action::PostMessage:
    return advance(link, link.counters->sent);
  case Action::AwaitMessage: {
    Word received = load(link.counters->received);
    return await(link, ForMessage, link.peer, [&] {
      return load(link.counters->sent) > received || isAborted(board);
    });
  }
  case Action::FreeSlot:
    return advance(link, link.counters->received);
  case Action::BeginRollCall:
    answerRollCall(link);
    [[fallthrough]];
  case Action::BeginCollective:
    return store(ownStage(link).waiting, ForRanks * stageLimit);
  case Action::EndRollCall:
    judgeRollCall(link);
    if (!isAborted(board))
      store(ownStage(link).unconfirmed, 0);
    [[fallthrough]];
  case Action::EndCollective:
    store(ownStage(link).waiting, Nothing);
    return countUnlessAborted(link);
  case Action::Agree:
    return agree(link);
  }
}

} // namespace quipc::runtime::protocol

#endif // QUIPC_RUNTIME_LINKS_PROTOCOL_H
