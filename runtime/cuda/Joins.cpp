#include "cuda/Joins.h"

#include "cuda/Tuning.h"
#include "quipc/Format/Layout.h"

#include <algorithm>
#include <array>

namespace quipc::runtime::cuda {
namespace {

using namespace hopper::products;
using Axes = std::array<Hopper::Axis, 2>;

/// With fewer tiles, cuBLASLt's smaller ones fill the card better.
constexpr int64_t fewestTiles = 64;
constexpr int timedRepeats = 2;

bool overlap(const fb::Region &one, const fb::Region &other) {
  return one.segment() == other.segment() &&
         one.offset() < other.offset() + other.bytes() &&
         other.offset() < one.offset() + one.bytes();
}

bool isAlongDepth(const fb::MatmulT &term) { return term.rhs->strides[1] == 1; }

Axes axesOf(const fb::ViewT &view, uint32_t boxRows,
            bool isTransposed = false) {
  size_t inner = isTransposed ? 1 : 2, outer = 3 - inner;
  return {{{view.shape[inner], view.strides[inner], hopper::panelColumns},
           {view.shape[outer], view.strides[outer], boxRows}}};
}
Axes lhsAxes(const fb::MatmulT &term) { return axesOf(*term.lhs, tileRows); }
Axes rhsAxes(const fb::MatmulT &term) {
  return axesOf(*term.rhs, hopper::panelColumns, isAlongDepth(term));
}

/// Adjacent commands, from `first` on.
struct Group {
  size_t first;
  std::vector<const fb::MatmulT *> terms;
  const fb::LaunchT *launch = nullptr;
  const fb::EpilogueT *epilogue = nullptr;

  size_t size() const { return terms.size() + (launch ? 1 : 0); }
  const fb::ViewT &result() const { return *terms.front()->result; }

  std::vector<fb::Region> outputs() const {
    std::vector<fb::Region> regions{*result().region};
    if (launch)
      regions.insert(regions.end(), launch->operands.begin() + epilogue->inputs,
                     launch->operands.end());
    return regions;
  }

  /// Whether nothing is written where the products still read.
  bool isFreeOfHazards() const {
    std::vector<const fb::ViewT *> inputs{terms.front()->addend.get()};
    for (const fb::MatmulT *term : terms)
      inputs.insert(inputs.end(), {term->lhs.get(), term->rhs.get()});
    return std::ranges::none_of(outputs(), [&](const fb::Region &output) {
      return std::ranges::any_of(inputs, [&](const fb::ViewT *input) {
        return input && overlap(*input->region, output);
      });
    });
  }
};

class Joiner {
public:
  Joiner(Gpu &gpu, const Image &image, const Kernels &kernels,
         const fb::ProgramT &part, std::vector<Enqueue> &commands)
      : gpu(gpu), image(image), kernels(kernels), part(part),
        commands(commands) {}

  void run() {
    std::vector<Group> groups;
    for (size_t index = 0; index < commands.size();) {
      Group group = findGroup(index);
      index += std::max<size_t>(group.size(), 1);
      if (!group.terms.empty())
        groups.push_back(std::move(group));
    }
    if (groups.empty() || !gpu.hopper.serves(*image.artifact))
      return;
    // Only what writes to the arena alone can be tried. Its like follow it.
    for (const Group &group : groups)
      if (std::ranges::all_of(group.outputs(), [&](const fb::Region &output) {
            return image.artifact->segments[output.segment()]->kind ==
                   fb::SegmentKind::Arena;
          }))
        choose(group);
    for (const Group &group : groups)
      if (auto choice = choices.find(describe(group));
          choice != choices.end() && choice->second != 0)
        apply(choice->second == 1 ? withoutLaunch(group) : group);
  }

private:
  static Group withoutLaunch(const Group &group) {
    return {group.first, group.terms};
  }

  bool canTake(const fb::MatmulT &term) const {
    const fb::ViewT &result = *term.result;
    return result.shape[0] == 1 && fb::elementBytes(result.dtype) == 2 &&
           fb::divideUp(result.shape[1], tileRows) *
                   fb::divideUp(result.shape[2], tileColumns) >=
               fewestTiles &&
           Hopper::canMap(image.address(*term.lhs), lhsAxes(term)) &&
           Hopper::canMap(image.address(*term.rhs), rhsAxes(term)) &&
           Hopper::canMap(image.address(result), axesOf(result, storedRows));
  }

  bool canBegin(const fb::MatmulT &term) const {
    return !term.addend ||
           (!fb::isDense(*term.addend) &&
            Hopper::canMap(image.address(*term.addend),
                           std::span(axesOf(*term.addend, 1).data(), 1)));
  }

  bool continues(const Group &group, const fb::MatmulT &term) const {
    const fb::ViewT &result = group.result();
    return term.addend && fb::isDense(*term.addend) &&
           image.address(*term.addend) == image.address(result) &&
           image.address(*term.result) == image.address(result) &&
           term.result->shape == result.shape &&
           term.result->dtype == result.dtype &&
           isAlongDepth(term) == isAlongDepth(*group.terms.front());
  }

  Group findGroup(size_t first) const {
    Group group{first, {}};
    for (size_t index = first;
         index < commands.size() && group.terms.size() < mostTerms; ++index) {
      const fb::MatmulT *term = part.commands[index]->operation.AsMatmul();
      if (!term || !canTake(*term) ||
          !(index == first ? canBegin(*term) : continues(group, *term)))
        break;
      group.terms.push_back(term);
    }
    if (group.terms.empty() || !group.isFreeOfHazards())
      return {first, {}};
    Group longer = withLaunch(group);
    return longer.isFreeOfHazards() ? longer : group;
  }

  Group withLaunch(Group group) const {
    size_t next = group.first + group.terms.size();
    const fb::LaunchT *launch = next < commands.size()
                                    ? part.commands[next]->operation.AsLaunch()
                                    : nullptr;
    if (!launch || launch->joins != group.terms.size())
      return group;
    const fb::EpilogueT *epilogue =
        image.artifact->kernels[launch->kernel]->epilogue.get();
    const fb::ViewT &result = group.result();
    if (epilogue && epilogue->inputs <= launch->operands.size() &&
        epilogue->dtype == result.dtype && epilogue->rows == result.shape[1] &&
        epilogue->columns == result.shape[2] &&
        epilogue->rhs_along_depth == isAlongDepth(*group.terms.front()))
      group.launch = launch, group.epilogue = epilogue;
    return group;
  }

  /// All on which the fastest way depends.
  std::string describe(const Group &group) const {
    std::string text =
        fb::concat("join ", fb::EnumNameDType(group.result().dtype),
                   fb::listText(group.result().shape),
                   group.terms.front()->addend ? " bias" : "");
    for (const fb::MatmulT *term : group.terms)
      text +=
          fb::concat(" ", term->lhs->shape[2], fb::listText(term->lhs->strides),
                     fb::listText(term->rhs->strides));
    if (group.launch) {
      const std::vector<uint8_t> &code =
          image.artifact->code_objects[group.epilogue->code_object]->binary;
      text += fb::concat(
          " ", std::hash<std::string_view>()(
                   {reinterpret_cast<const char *>(code.data()), code.size()}));
    }
    return text;
  }

  /// 0 is each command alone, 1 the products as one, and 2 all as one.
  void choose(const Group &group) {
    std::string key = describe(group);
    if (choices.contains(key))
      return;
    std::span alone = std::span(commands).subspan(group.first, group.size());
    std::vector<std::vector<Enqueue>> ways{{alone.begin(), alone.end()},
                                           {prepare(withoutLaunch(group))}};
    if (group.launch) {
      ways.back().push_back(alone.back());
      ways.push_back({prepare(group)});
    }
    choices[key] = chooseFastest(gpu.matmuls.describeSetting() + key,
                                 ways.size(), timedRepeats, gpu.stream.get(),
                                 [&](size_t way, cudaStream_t stream) {
                                   for (const Enqueue &enqueue : ways[way])
                                     enqueue(stream);
                                 });
  }

  void apply(const Group &group) {
    std::span joined = std::span(commands).subspan(group.first, group.size());
    std::ranges::fill(joined, nullptr);
    joined.back() = prepare(group);
  }

  Arguments describeTensors(const Group &group) const {
    const fb::ViewT &result = group.result();
    const fb::MatmulT &first = *group.terms.front();
    Arguments args{
        .result =
            Hopper::map(image.address(result), axesOf(result, storedRows)),
        .bias = first.addend ? image.address(*first.addend) : nullptr,
        .rows = static_cast<int>(result.shape[1]),
        .columns = static_cast<int>(result.shape[2])};
    for (const fb::MatmulT *term : group.terms) {
      args.lhs[args.terms] =
          Hopper::map(image.address(*term->lhs), lhsAxes(*term));
      args.rhs[args.terms] =
          Hopper::map(image.address(*term->rhs), rhsAxes(*term));
      args.depths[args.terms++] = static_cast<int>(term->lhs->shape[2]);
    }
    return args;
  }

  Enqueue prepare(const Group &group) const {
    Arguments args = describeTensors(group);
    cudaKernel_t kernel =
        group.launch
            ? kernels.find(group.epilogue->code_object, group.epilogue->symbol)
            : gpu.hopper.findKernel(
                  fb::concat(
                      "products_", fb::EnumNameDType(group.result().dtype),
                      isAlongDepth(*group.terms.front()) ? "_Depth" : "_Width"),
                  "quipc_products");
    int64_t clusters = std::min<int64_t>(
        gpu.hopper.countSms() / clusterBlocks,
        fb::divideUp(args.rows, int64_t{clusterBlocks} * tileRows) *
            fb::divideUp(args.columns, tileColumns));
    Launch launch{gpu.hopper.withAllMemory(kernel),
                  static_cast<unsigned>(clusters * clusterBlocks), threads,
                  hopper::sharedBytes, true};
    std::vector<void *> operands = group.launch
                                       ? addressesOf(image, *group.launch)
                                       : std::vector<void *>();
    return [launch, args, operands](cudaStream_t stream) mutable {
      launch.enqueue({&args}, operands, stream);
    };
  }

  Gpu &gpu;
  const Image &image;
  const Kernels &kernels;
  const fb::ProgramT &part;
  std::vector<Enqueue> &commands;
  std::map<std::string, size_t> choices;
};

} // namespace

void joinCommands(Gpu &gpu, const Image &image, const Kernels &kernels,
                  const fb::ProgramT &part, std::vector<Enqueue> &commands) {
  // A choice by timing may differ from run to run, and the rounding with it.
  if (!image.artifact->deterministic)
    Joiner(gpu, image, kernels, part, commands).run();
}

} // namespace quipc::runtime::cuda
