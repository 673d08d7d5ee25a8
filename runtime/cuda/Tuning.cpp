#include "cuda/Tuning.h"

#include "cuda/Graph.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <utility>

namespace quipc::runtime::cuda {
namespace {

namespace fs = std::filesystem;

/// Before each round but the first, a candidate drops out if it has taken this
/// many times as long as the fastest.
constexpr std::array<float, 2> hopeless = {1.06F, 1.02F};
constexpr float clearGain = 0.98F;
/// In milliseconds. Processes that share a GPU take turns of about two.
constexpr float shortestPause = 0.25F;
/// What the card's clock may change a time by.
constexpr float largestDrift = 0.15F;
constexpr int mostContests = 3;

/// The folder that the compiler keeps its kernels in.
fs::path findCache() {
  if (const char *chosen = std::getenv("QUIPC_CACHE_DIR"))
    return chosen;
  if (const char *caches = std::getenv("XDG_CACHE_HOME"))
    return fs::path(caches) / "quipc";
  const char *home = std::getenv("HOME");
  return home ? fs::path(home) / ".cache/quipc" : fs::path();
}

/// A file that processes append their findings to. The first that names a
/// candidate counts, so all of them make the same choice. A program that cannot
/// write it only starts later.
class Entry {
public:
  explicit Entry(const std::string &key) {
    if (fs::path cache = findCache(); !cache.empty())
      path =
          cache / "algorithms" / std::to_string(std::hash<std::string>()(key));
  }

  std::optional<size_t> read(size_t candidates) const {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);)
      for (size_t candidate = 0; candidate < candidates; ++candidate)
        if (line == std::to_string(candidate))
          return candidate;
    return std::nullopt;
  }

  void append(const std::string &finding) const {
    std::error_code ignored;
    fs::create_directories(path.parent_path(), ignored);
    std::ofstream(path, std::ios::app) << fb::concat("\n", finding, "\n");
  }

private:
  fs::path path;
};

/// A graph takes the host's launch costs out of a short kernel's time.
GraphExec buildRepeats(size_t candidate, int repeats, cudaStream_t stream,
                       const EnqueueCandidate &enqueue) {
  Enqueue repeated = [&](cudaStream_t captured) {
    for (int repeat = 0; repeat < repeats; ++repeat)
      enqueue(candidate, captured);
  };
  return buildGraph({{repeated, {}}}, "a timed candidate", stream);
}

/// Whether a pause for another process could be what sets them apart.
bool isFarSlower(float time, float other) {
  return time > other + std::max(shortestPause, other * largestDrift);
}

/// Finds each candidate's least time. They take turns, since the clock drifts
/// as the card warms up.
class Contest {
public:
  Contest(std::vector<GraphExec> graphs, cudaStream_t stream)
      : graphs(std::move(graphs)), stream(stream),
        least(this->graphs.size(), INFINITY) {
    for (size_t mark = 0; mark <= least.size(); ++mark)
      marks.push_back(createEvent(cudaEventDefault));
  }

  /// Tells whether each candidate's times agreed, with earlier runs' too.
  bool run() {
    isSteady = true;
    std::vector<size_t> running(graphs.size()), doubted;
    std::iota(running.begin(), running.end(), 0);
    timeRound(running, /*warmsUp=*/true);
    // A single time cannot tell a slow candidate from an interrupted one.
    for (size_t index : running)
      if (isFarSlower(least[index], std::ranges::min(least)))
        doubted.push_back(index);
    for (float factor : hopeless) {
      float limit = factor * std::ranges::min(least);
      std::erase_if(running,
                    [&](size_t index) { return least[index] > limit; });
      // Their second times need not be exact, so they serve to warm up.
      std::vector<size_t> turns = std::exchange(doubted, {});
      bool warmsUp = turns.empty();
      if (running.size() > 1)
        turns.insert(turns.end(), running.begin(), running.end());
      if (!turns.empty())
        timeRound(turns, warmsUp);
    }
    return isSteady;
  }

  size_t findFastest() const {
    std::vector<float> times = least;
    times[0] *= clearGain;
    return std::ranges::min_element(times) - times.begin();
  }

private:
  void timeRound(const std::vector<size_t> &turns, bool warmsUp) {
    const char *action = "time a candidate";
    // Nor may the first candidate alone find the GPU idle.
    if (warmsUp)
      check(cudaGraphLaunch(graphs[turns.front()].get(), stream), action);
    check(cudaEventRecord(marks[0].get(), stream), action);
    for (size_t turn = 0; turn < turns.size(); ++turn) {
      check(cudaGraphLaunch(graphs[turns[turn]].get(), stream), action);
      check(cudaEventRecord(marks[turn + 1].get(), stream), action);
    }
    check(cudaStreamSynchronize(stream), action);
    for (size_t turn = 0; turn < turns.size(); ++turn) {
      float time = 0, &known = least[turns[turn]];
      check(
          cudaEventElapsedTime(&time, marks[turn].get(), marks[turn + 1].get()),
          action);
      if (std::isfinite(known) &&
          isFarSlower(std::max(time, known), std::min(time, known)))
        isSteady = false;
      known = std::min(known, time);
    }
  }

  std::vector<GraphExec> graphs;
  cudaStream_t stream;
  std::vector<float> least;
  std::vector<Event> marks;
  bool isSteady = true;
};

} // namespace

size_t chooseFastest(const std::string &key, size_t candidates, int repeats,
                     cudaStream_t stream, const EnqueueCandidate &enqueue) {
  if (candidates == 1)
    return 0;
  Entry entry(key);
  if (std::optional<size_t> known = entry.read(candidates))
    return *known;

  std::vector<GraphExec> graphs;
  graphs.reserve(candidates);
  for (size_t candidate = 0; candidate < candidates; ++candidate)
    graphs.push_back(buildRepeats(candidate, repeats, stream, enqueue));
  Contest contest(std::move(graphs), stream);
  bool isSteady = false;
  for (int count = 0; count < mostContests && !isSteady; ++count)
    isSteady = contest.run();
  size_t fastest = contest.findFastest();
  entry.append(isSteady ? std::to_string(fastest) : "disturbed");
  return entry.read(candidates).value_or(fastest);
}

} // namespace quipc::runtime::cuda
