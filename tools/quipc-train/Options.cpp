#include "Options.h"

#include "core/Error.h"

#include <charconv>
#include <cmath>
#include <cstdio>
#include <getopt.h>
#include <sstream>

namespace quipc::train {
namespace {

using runtime::requireArgument;

constexpr const char *help =
    R"(USAGE: quipc train <model.quip> --data FILE --steps N --out DIR [options]

Trains a compiled step on the batches of a safetensors file, over and over.

  --data FILE       A tensor for each input, under its name: a stack of batches,
                    or their rows
  --steps N         How many steps to take, counting those before a --resume
  --out DIR         Where the checkpoint and metrics.jsonl go
  --weights FILE    The initial weights; by default <model.quip>.safetensors
  --eval-data FILE  Batches whose mean loss is reported at each save
  --lr X            The learning rate of every group
  --seed N          Keys the dropout masks; by default 0
  --devices I,J,..  A GPU for each of the step's devices; by default 0,1,..
  --save-every N    Save every N steps, and not only at the end
  --resume          Go on from the checkpoint in --out
  --overwrite       Replace the results in --out
)";

constexpr option flags[] = {{"data", required_argument, nullptr, 'd'},
                            {"steps", required_argument, nullptr, 'n'},
                            {"out", required_argument, nullptr, 'o'},
                            {"weights", required_argument, nullptr, 'w'},
                            {"eval-data", required_argument, nullptr, 'e'},
                            {"lr", required_argument, nullptr, 'l'},
                            {"seed", required_argument, nullptr, 's'},
                            {"devices", required_argument, nullptr, 'g'},
                            {"save-every", required_argument, nullptr, 'k'},
                            {"resume", no_argument, nullptr, 'r'},
                            {"overwrite", no_argument, nullptr, 'f'},
                            {"help", no_argument, nullptr, 'h'},
                            {}};

template <typename Number>
Number parseNumber(const char *flag, const std::string &text, Number least) {
  Number number{};
  const char *last = text.data() + text.size();
  auto [end, error] = std::from_chars(text.data(), last, number);
  requireArgument(error == std::errc() && end == last && number >= least &&
                      std::isfinite(number),
                  flag, " takes ",
                  std::is_integral_v<Number> ? "a whole number" : "a number",
                  " from ", least, " up, not '", text, "'");
  return number;
}

std::vector<int> parseDevices(const std::string &text) {
  std::vector<int> devices;
  std::istringstream items(text + ",");
  for (std::string item; std::getline(items, item, ',');)
    devices.push_back(parseNumber("--devices", item, 0));
  return devices;
}

void setFlag(Options &options, int flag, const char *value) {
  switch (flag) {
  case 'd':
    options.data = value;
    break;
  case 'n':
    options.steps = parseNumber<uint64_t>("--steps", value, 1);
    break;
  case 'o':
    options.out = value;
    break;
  case 'w':
    options.weights = value;
    break;
  case 'e':
    options.evalData = value;
    break;
  case 'l':
    options.lr = parseNumber("--lr", value, 0.0);
    break;
  case 's':
    options.seed = parseNumber<uint64_t>("--seed", value, 0);
    break;
  case 'g':
    options.devices = parseDevices(value);
    break;
  case 'k':
    options.saveEvery = parseNumber<uint64_t>("--save-every", value, 1);
    break;
  case 'r':
    options.resume = true;
    break;
  case 'f':
    options.overwrite = true;
    break;
  default: // getopt has named the flag
    throw runtime::Error(QUIPC_INVALID_ARGUMENT, "see quipc train --help");
  }
}

} // namespace

std::optional<Options> parseOptions(int argc, char **argv) {
  Options options;
  for (int flag;
       (flag = getopt_long(argc, argv, "o:h", flags, nullptr)) >= 0;) {
    if (flag == 'h') {
      std::fputs(help, stdout);
      return std::nullopt;
    }
    setFlag(options, flag, optarg);
  }
  requireArgument(argc - optind == 1,
                  "name one .quip file: see quipc train --help");
  options.artifact = argv[optind];
  requireArgument(!options.data.empty(), "name the batches with --data");
  requireArgument(options.steps > 0, "say how long to train with --steps");
  requireArgument(!options.out.empty(), "name a folder for results with --out");
  requireArgument(!options.resume || !options.overwrite,
                  "choose one of --resume and --overwrite");
  return options;
}

} // namespace quipc::train
