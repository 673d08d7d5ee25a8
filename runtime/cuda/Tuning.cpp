#include "cuda/Tuning.h"

#include "cuda/Graph.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>

namespace quipc::runtime::cuda {
namespace {

namespace fs = std::filesystem;

/// Before each round, a candidate drops out if it has taken this many times as
/// long as the fastest.
constexpr std::array<float, 3> hopeless = {INFINITY, 1.06F, 1.02F};
constexpr float clearGain = 0.98F;

/// The folder that the compiler keeps its kernels in.
fs::path findCache() {
  if (const char *chosen = std::getenv("QUIPC_CACHE_DIR"))
    return chosen;
  if (const char *caches = std::getenv("XDG_CACHE_HOME"))
    return fs::path(caches) / "quipc";
  const char *home = std::getenv("HOME");
  return home ? fs::path(home) / ".cache/quipc" : fs::path();
}

/// A file that processes append their findings to. The first one counts, so all
/// of them make the same choice. A program that cannot write it only starts
/// later.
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

  void append(size_t candidate) const {
    std::error_code ignored;
    fs::create_directories(path.parent_path(), ignored);
    std::ofstream(path, std::ios::app) << fb::concat("\n", candidate, "\n");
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

/// The candidates take turns, since the clock drifts as the card warms up.
std::vector<float> timeGraphs(const std::vector<GraphExec> &graphs,
                              cudaStream_t stream) {
  const char *action = "time a candidate";
  std::vector<Event> marks(graphs.size() + 1);
  for (Event &mark : marks)
    mark = createEvent(cudaEventDefault);
  std::vector<float> least(graphs.size(), INFINITY);
  std::vector<size_t> running(graphs.size());
  std::iota(running.begin(), running.end(), 0);
  for (float factor : hopeless) {
    float limit = factor * std::ranges::min(least);
    std::erase_if(running, [&](size_t index) { return least[index] > limit; });
    if (running.size() == 1)
      break;
    // Nor may the first candidate alone find the GPU idle.
    check(cudaGraphLaunch(graphs[running.front()].get(), stream), action);
    check(cudaEventRecord(marks[0].get(), stream), action);
    for (size_t turn = 0; turn < running.size(); ++turn) {
      check(cudaGraphLaunch(graphs[running[turn]].get(), stream), action);
      check(cudaEventRecord(marks[turn + 1].get(), stream), action);
    }
    check(cudaStreamSynchronize(stream), action);
    for (size_t turn = 0; turn < running.size(); ++turn) {
      float time = 0;
      check(
          cudaEventElapsedTime(&time, marks[turn].get(), marks[turn + 1].get()),
          action);
      least[running[turn]] = std::min(least[running[turn]], time);
    }
  }
  return least;
}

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
  std::vector<float> times = timeGraphs(graphs, stream);
  times[0] *= clearGain;
  size_t fastest = std::ranges::min_element(times) - times.begin();
  entry.append(fastest);
  return entry.read(candidates).value_or(fastest);
}

} // namespace quipc::runtime::cuda
