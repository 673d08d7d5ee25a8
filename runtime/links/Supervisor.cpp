#include "links/Supervisor.h"

#include <algorithm>
#include <condition_variable>

namespace quipc::runtime {
namespace {

using namespace protocol;

constexpr Seconds longestTick(0.05);
/// A promised vote takes microseconds, unless its device has died.
constexpr Seconds timeToStop(10);

Wait kindOf(Word waiting) { return Wait{waiting / stageLimit}; }

} // namespace

Supervisor::Supervisor(Board &board, const Options &options, Patrol patrol)
    : board(board), options(options), patrol(std::move(patrol)),
      expected(options.deviceCount()) {
  if (options.deviceCount() > 1 || options.ranks > 1)
    watcher =
        std::jthread([this](const std::stop_token &stop) { watch(stop); });
}

std::string Supervisor::nameOf(size_t stage) const {
  return fb::concat("stage ", stage,
                    options.target == fb::Target::Cuda
                        ? fb::concat(" (cuda:", options.ordinals[stage], ")")
                        : "",
                    options.ranks > 1 ? fb::concat(" of rank ", options.rank)
                                      : "");
}

void Supervisor::abort(const std::string &cause) {
  std::scoped_lock lock(mutex);
  if (isAborted())
    return;
  publish(board, board.alarm, Aborted);
  reason = cause;
}

Error Supervisor::fail(size_t stage, const std::exception &cause) {
  const auto *error = dynamic_cast<const Error *>(&cause);
  quipc_status status = QUIPC_DEVICE_ERROR;
  if (error)
    status = error->status;
  else if (dynamic_cast<const std::bad_alloc *>(&cause))
    status = QUIPC_OUT_OF_MEMORY;
  if (!watcher.joinable())
    return Error(status, cause.what());
  Error named(status, nameOf(stage), " failed: ", cause.what());
  abort(named.what());
  return named;
}

std::string Supervisor::getReason() {
  Word finding = load(board.finding);
  if (finding == OtherAborted)
    return "another rank has been aborted";
  if (finding == OtherProgram)
    return "the ranks run different programs: each must compile the same "
           "model and options, and make the same calls with the same shapes";
  std::scoped_lock lock(mutex);
  return reason;
}

bool Supervisor::isAbandoned() const { return load(board.alarm) == Abandoned; }

bool Supervisor::mayHaveSpoiledWeights() const {
  return options.hasShards && isAborted() &&
         std::any_of(board.stages, board.stages + expected.size(),
                     [](Stage &stage) { return load(stage.unconfirmed) != 0; });
}

bool Supervisor::waitsForRanks(size_t stage) const {
  return kindOf(load(board.stages[stage].waiting)) == ForRanks;
}

void Supervisor::resume() {
  std::scoped_lock lock(mutex);
  for (size_t stage = 0; stage < expected.size(); ++stage) {
    Stage &words = board.stages[stage];
    for (Word *word : {&words.waiting, &words.passed, &words.promised,
                       &words.voted, &expected[stage]})
      store(*word, 0);
  }
  store(board.alarm, Running);
}

Word Supervisor::expect(size_t stage, Word links) {
  expected[stage] += links;
  return links ? expected[stage] : 0;
}

bool Supervisor::hasPassed(size_t stage, Word links) const {
  return load(board.stages[stage].passed) >= links;
}

Error Supervisor::describeHarm(bool isStep) {
  // The ranks gather their updated shards after they have agreed.
  const char *fate = options.hasShards ? "; start again from a checkpoint"
                                       : "; the step was not applied";
  return Error(QUIPC_ABORTED, getReason(), isStep ? fate : "");
}

/// Follows the waits to the stage that holds up the others.
std::string Supervisor::blame(const std::vector<Word> &waiting) const {
  size_t stage = std::ranges::max_element(waiting) - waiting.begin();
  double seconds = options.timeout.count();
  for (size_t hops = 0; hops < waiting.size(); ++hops) {
    Wait wait = kindOf(waiting[stage]);
    if (wait == ForRanks)
      return fb::concat("another rank has stalled or died: ", nameOf(stage),
                        " waited ", seconds, " s in a collective");
    size_t peer = waiting[stage] % stageLimit;
    if (waiting[peer] == Nothing)
      return fb::concat(nameOf(peer), " has stalled: ", nameOf(stage),
                        " waited ", seconds, " s for it to ",
                        wait == ForSlot      ? "take a message"
                        : wait == ForMessage ? "send a message"
                                             : "vote on the step");
    stage = peer;
  }
  return fb::concat(nameOf(stage), " and ", nameOf(waiting[stage] % stageLimit),
                    " are among stages that waited ", seconds,
                    " s for each other");
}

void Supervisor::watch(const std::stop_token &stop) {
  Seconds tick = std::min(longestTick, options.timeout / 4);
  // Ticks are counted, so that a suspended process is not taken for a stall.
  Seconds stalled{}, aborted{};
  std::vector<Word> waiting(expected.size());
  Word progress = 0;
  std::condition_variable_any sleeper;
  std::unique_lock lock(mutex);
  while (!sleeper.wait_for(lock, stop, tick,
                           [&] { return stop.stop_requested(); })) {
    aborted = isAborted() ? aborted + tick : Seconds{};
    if (aborted > timeToStop)
      publish(board, board.alarm, Abandoned);
    lock.unlock();

    Word passed = 0;
    bool isWaiting = false;
    for (size_t stage = 0; stage < waiting.size(); ++stage) {
      waiting[stage] = load(board.stages[stage].waiting);
      isWaiting |= waiting[stage] != Nothing;
      passed += load(board.stages[stage].passed);
    }
    stalled = isWaiting && passed == progress ? stalled + tick : Seconds{};
    progress = passed;
    if (stalled > options.timeout)
      abort(blame(waiting));
    if (patrol)
      patrol(*this);
    lock.lock();
  }
}

} // namespace quipc::runtime
