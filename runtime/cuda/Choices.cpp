#include "cuda/Choices.h"

#include "cuda/Tuning.h"
#include "quipc/Format/Operands.h"

#include <algorithm>

namespace quipc::runtime::cuda {
namespace {

constexpr int timedRepeats = 2;

bool canRun(const Way &way, const Kernels &kernels) {
  return std::ranges::all_of(way, [&](const Step &step) {
    const fb::LaunchT *launch = step.command->operation.AsLaunch();
    return !launch || kernels.canRun(*launch);
  });
}

template <typename Predicate>
bool allSteps(const std::vector<Way> &ways, const Predicate &holds) {
  return std::ranges::all_of(
      ways, [&](const Way &way) { return std::ranges::all_of(way, holds); });
}

size_t hashOf(const std::vector<uint8_t> &bytes) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char *>(bytes.data()), bytes.size()});
}

class Chooser {
public:
  Chooser(Gpu &gpu, const Image &image) : gpu(gpu), image(image) {}

  /// Only what has its results in an arena can be tried.
  void tryOut(const std::vector<Way> &ways) {
    if (!allSteps(ways, [&](const Step &step) { return isHarmless(step); }))
      return;
    auto [known, isNew] = fastest.try_emplace(describe(ways));
    if (isNew)
      known->second = chooseFastest(
          gpu.matmuls.describeSetting() + known->first, ways.size(),
          timedRepeats, gpu.stream.get(), [&](size_t way, cudaStream_t stream) {
            for (const Step &step : ways[way])
              step.enqueue(stream);
          });
  }

  /// What could not be tried follows its like, or else takes its first way.
  size_t find(const std::vector<Way> &ways) {
    auto known = fastest.find(describe(ways));
    return known == fastest.end() ? 0 : known->second;
  }

private:
  bool isHarmless(const Step &step) const {
    return std::ranges::all_of(
        fb::listOperands(step.command->operation),
        [&](const fb::Operand &operand) {
          return operand.use != fb::Operand::Written ||
                 image.artifact->segments[operand.region.segment()]->kind ==
                     fb::SegmentKind::Arena;
        });
  }

  std::string describe(const fb::LaunchT &launch) {
    const fb::KernelT &kernel = *image.artifact->kernels[launch.kernel];
    auto [code, isNew] = codeHashes.try_emplace(kernel.code_object);
    if (isNew)
      code->second =
          hashOf(image.artifact->code_objects[kernel.code_object]->binary);
    return fb::concat(" ", kernel.symbol, " ", code->second, " ",
                      launch.arguments ? hashOf(launch.arguments->bytes) : 0);
  }

  /// All on which the fastest way depends: everything but addresses.
  std::string describe(const std::vector<Way> &ways) {
    std::string text;
    for (const Way &way : ways) {
      text += " or";
      for (const Step &step : way) {
        const fb::OperationUnion &operation = step.command->operation;
        text += operation.AsLaunch() ? describe(*operation.AsLaunch())
                                     : fb::EnumNameOperation(operation.type);
        for (auto [region, view, use] : fb::listOperands(operation))
          if (view)
            text += fb::EnumNameDType(view->dtype) + fb::listText(view->shape) +
                    fb::listText(view->strides);
      }
    }
    return text;
  }

  Gpu &gpu;
  const Image &image;
  std::map<std::string, size_t> fastest;
  std::map<uint32_t, size_t> codeHashes;
};

} // namespace

std::vector<Way> listWays(const fb::CommandT &command, const Kernels &kernels) {
  const fb::ChoiceT *choice = command.operation.AsChoice();
  if (!choice)
    return {{{&command}}};
  std::vector<Way> ways;
  for (const auto &alternative : choice->alternatives) {
    Way &way = ways.emplace_back();
    for (const auto &step : alternative->steps)
      way.push_back({step.get()});
  }
  auto isForeign = [&](const Way &way) { return !canRun(way, kernels); };
  // If none can run, preparing the first says why.
  bool runs = !std::ranges::all_of(ways, isForeign);
  if (runs)
    std::erase_if(ways, isForeign);
  if (!runs || !choice->timed)
    ways.resize(1);
  return ways;
}

void chooseWays(Gpu &gpu, const Image &image,
                std::span<std::vector<Way>> commands) {
  std::vector<std::vector<Way> *> open;
  for (std::vector<Way> &ways : commands)
    if (ways.size() > 1 && allSteps(ways, [](const Step &step) {
          return step.enqueue != nullptr;
        }))
      open.push_back(&ways);
  Chooser chooser(gpu, image);
  for (const std::vector<Way> *ways : open)
    chooser.tryOut(*ways);
  for (std::vector<Way> *ways : open) {
    std::swap(ways->front(), (*ways)[chooser.find(*ways)]);
    ways->resize(1);
  }
}

} // namespace quipc::runtime::cuda
