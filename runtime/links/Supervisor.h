#ifndef QUIPC_RUNTIME_LINKS_SUPERVISOR_H
#define QUIPC_RUNTIME_LINKS_SUPERVISOR_H

#include "core/Error.h"
#include "core/Options.h"
#include "links/Protocol.h"

#include <functional>
#include <mutex>
#include <thread>

namespace quipc::runtime {

/// Watches a trainer's stages from the host, and ends their waits when they
/// make no progress. It calls no driver, as any such call may block. Usable
/// from any thread.
class Supervisor {
public:
  /// Called regularly from the supervisor's thread. It must not block.
  using Patrol = std::function<void(Supervisor &)>;

  /// The board is zeroed, and outlives the supervisor, as the options do.
  Supervisor(protocol::Board &board, const Options &options,
             Patrol patrol = {});

  protocol::Board &getBoard() const { return board; }
  /// Prints as `stage 2 (cuda:0)`.
  std::string nameOf(size_t stage) const;

  /// The first reason is kept.
  void abort(const std::string &reason);
  /// Aborts for a stage that cannot go on, and returns the error to throw.
  Error fail(size_t stage, const std::exception &cause);
  bool isAborted() const { return protocol::isAborted(board); }
  std::string getReason();
  /// Whether the stages have had their time to stop since the abort.
  bool isAbandoned() const;
  /// Whether an abort has come while the ranks gathered their updated shards.
  bool mayHaveSpoiledWeights() const;
  bool waitsForRanks(size_t stage) const;
  /// Forgets an abort. Nothing may be running.
  void resume();

  /// Announces a run with so many links on that stage. It is unharmed there if
  /// `hasPassed` holds for the result once it has ended.
  protocol::Word expect(size_t stage, protocol::Word links);
  bool hasPassed(size_t stage, protocol::Word expected) const;
  /// What to throw for a run that was harmed.
  Error describeHarm(bool isStep);

private:
  void watch(const std::stop_token &stop);
  std::string blame(const std::vector<protocol::Word> &waiting) const;

  protocol::Board &board;
  const Options &options;
  Patrol patrol;
  std::vector<protocol::Word> expected;
  std::mutex mutex;
  std::string reason;
  std::jthread watcher;
};

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_LINKS_SUPERVISOR_H
