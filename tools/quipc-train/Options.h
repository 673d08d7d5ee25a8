// The flags of `quipc train`.

#ifndef QUIPC_TOOLS_QUIPC_TRAIN_OPTIONS_H
#define QUIPC_TOOLS_QUIPC_TRAIN_OPTIONS_H

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace quipc::train {

struct Options {
  std::string artifact, weights, data, evalData, out;
  uint64_t steps = 0;
  /// 0 saves only at the end.
  uint64_t saveEvery = 0;
  std::optional<uint64_t> seed;
  std::optional<double> lr;
  std::vector<int> devices;
  bool resume = false, overwrite = false;
};

/// Throws on a bad flag. Gives nothing after printing the help.
std::optional<Options> parseOptions(int argc, char **argv);

} // namespace quipc::train

#endif // QUIPC_TOOLS_QUIPC_TRAIN_OPTIONS_H
