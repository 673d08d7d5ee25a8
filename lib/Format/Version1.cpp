// All that version 1 left unsaid. These numbers describe stored files, so they
// never change, whatever becomes of kernels/ and of the optimizers.

#include "Version1.h"

#include "quipc/Format/Layout.h"
#include "quipc/Format/Message.h"
#include "quipc/Format/Operands.h"
#include "quipc/Format/Verifier.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <span>
#include <utility>

namespace quipc::fb {
namespace {

using Commands = std::vector<std::unique_ptr<CommandT>>;
using Epilogues = std::vector<std::unique_ptr<V1EpilogueT>>;

//===----------------------------------------------------------------------===//
// Names
//===----------------------------------------------------------------------===//

void nameOptimizerState(ArtifactT &artifact) {
  constexpr const char *slots[] = {"first_moment/", "second_moment/",
                                   "max_second_moment/", "step_count/"};
  for (const auto &tensor : artifact.tensors) {
    if (tensor->role < Role::OptimizerState || tensor->role > Role::V1StepCount)
      continue;
    tensor->name.insert(0, slots[static_cast<int>(tensor->role) -
                                 static_cast<int>(Role::OptimizerState)]);
    tensor->role = Role::OptimizerState;
  }
  artifact.hyperparameter_names = {"lr",        "weight_decay", "beta1",
                                   "beta2",     "eps",          "momentum",
                                   "dampening", "max_grad_norm"};
}

//===----------------------------------------------------------------------===//
// The rows of a profile
//===----------------------------------------------------------------------===//

double countOf(const ViewT &view) {
  return static_cast<double>(elementCount(view));
}

/// A broadcast axis is counted once.
double countTraffic(const OperationUnion &call) {
  double total = 0;
  for (auto [region, view, use] : listOperands(call)) {
    if (!view)
      continue;
    auto bytes = static_cast<double>(elementBytes(view->dtype));
    for (size_t axis = 0; axis < view->shape.size(); ++axis)
      bytes *= view->strides[axis] ? static_cast<double>(view->shape[axis]) : 1;
    total += bytes;
  }
  return total;
}

void describeWork(CommandT &command) {
  auto describe = [&](const char *kind, const std::string &name,
                      const ViewT &one, const char *separator,
                      const ViewT &other, double products) {
    command.work = std::make_unique<WorkT>();
    command.work->kind = kind;
    command.work->name =
        concat(name, listText(one.shape), separator, listText(other.shape));
    command.work->bytes = countTraffic(command.operation);
    command.work->flops = 2 * products;
    command.work->dtype = one.dtype;
  };
  if (const MatmulT *call = command.operation.AsMatmul())
    describe("matmul", "", *call->lhs, " x ", *call->rhs,
             countOf(*call->result) * static_cast<double>(call->lhs->shape[2]));
  if (const AttentionT *call = command.operation.AsAttention())
    describe("attention", call->grad_output ? "backward " : "forward ",
             *call->query, " on ", *call->key,
             (countOf(*call->query) + countOf(*call->output)) *
                 static_cast<double>(call->key->shape[1]) *
                 (call->causal ? 0.5 : 1) * (call->grad_output ? 2.5 : 1));
  if (const ConvolutionT *call = command.operation.AsConvolution())
    describe("convolution", concat(EnumNameComputed(call->computed), " of "),
             *call->input, " * ", *call->filter,
             countOf(*call->output) * countOf(*call->filter) /
                 static_cast<double>(call->filter->shape[0]));
}

//===----------------------------------------------------------------------===//
// Epilogues
//===----------------------------------------------------------------------===//

// How their kernels divide a product, and where they find their arguments.
constexpr int64_t tileRows = 128, tileColumns = 256, panelColumns = 64,
                  storedRows = 16, clusterBlocks = 2, threads = 384,
                  sharedBytes = 227 << 10, swizzleBytes = 128, alignment = 16;
constexpr uint32_t mostTerms = 4, lhsAt = 0, rhsAt = 512, resultAt = 1024,
                   biasAt = 1152, depthsAt = 1160, termsAt = 1176,
                   rowsAt = 1180, columnsAt = 1184, argumentBytes = 1216;

/// The launch of an epilogue's kernel, in place of its products and its launch.
class JoinedLaunch {
public:
  JoinedLaunch(const V1EpilogueT &epilogue, const LaunchT &plain)
      : epilogue(epilogue), plain(plain) {
    arguments.bytes.resize(argumentBytes);
  }

  /// False if the kernel cannot take these products. Version 1 left it to the
  /// runtime to find that out.
  bool take(std::span<const std::unique_ptr<CommandT>> products) {
    for (const auto &command : products) {
      const MatmulT *term = command->operation.AsMatmul();
      if (!term || terms == mostTerms || !takeTerm(*term))
        return false;
    }
    setNumber(termsAt, terms);
    setNumber(rowsAt, epilogue.rows);
    setNumber(columnsAt, epilogue.columns);
    if (epilogue.inputs > plain.operands.size())
      return false;
    // It writes while the products still read.
    std::vector<Region> written(plain.operands.begin() + epilogue.inputs,
                                plain.operands.end());
    written.push_back(*result->region);
    for (const Region &output : written)
      for (const Region &input : launch.operands)
        if (overlap(input, output))
          return false;
    return result->region->offset() % alignment == 0 &&
           2 * epilogue.columns % alignment == 0;
  }

  LaunchT finish(uint32_t kernel) {
    launch.inputs = launch.operands.size() + epilogue.inputs;
    for (const Region &operand : plain.operands) {
      arguments.passed.push_back(launch.operands.size());
      launch.operands.push_back(operand);
    }
    map(resultAt, *result, 2, storedRows);
    launch.kernel = kernel;
    launch.arguments = std::make_unique<ArgumentsT>(std::move(arguments));
    return std::move(launch);
  }

private:
  bool takeTerm(const MatmulT &term) {
    if (term.result->dtype != epilogue.dtype ||
        elementBytes(epilogue.dtype) != 2 ||
        term.result->shape !=
            std::vector<int64_t>{1, epilogue.rows, epilogue.columns} ||
        !(result ? addsToResult(term) : takeBias(term.addend.get())))
      return false;
    result = term.result.get();
    uint32_t number = terms++;
    setNumber(depthsAt + number * sizeof(int32_t), term.lhs->shape[2]);
    return map(lhsAt + number * tensorMapBytes, *term.lhs, 2, tileRows) &&
           map(rhsAt + number * tensorMapBytes, *term.rhs,
               epilogue.rhs_along_depth ? 1 : 2, panelColumns);
  }

  bool addsToResult(const MatmulT &term) const {
    auto isResult = [&](const ViewT &view) {
      return view.region->segment() == result->region->segment() &&
             view.region->offset() == result->region->offset() && isDense(view);
    };
    return term.addend && isResult(*term.addend) && isResult(*term.result);
  }

  bool takeBias(const ViewT *bias) {
    if (!bias)
      return true;
    arguments.pointers.push_back(pointTo(biasAt, *bias));
    return !isDense(*bias) && bias->region->offset() % alignment == 0;
  }

  bool map(uint32_t at, const ViewT &view, size_t inner, int64_t boxRows) {
    size_t outer = 3 - inner;
    auto &map = *arguments.tensor_maps.emplace_back(new TensorMapT);
    map.data = std::make_unique<Pointer>(pointTo(at, view));
    map.element_bytes = 2;
    map.swizzle_bytes = swizzleBytes;
    map.extents = {view.shape[inner], view.shape[outer]};
    map.strides = {view.shape[outer] == 1 ? alignment
                                          : 2 * view.strides[outer]};
    map.box = {panelColumns, boxRows};
    return view.strides[inner] == 1 && map.strides[0] % alignment == 0 &&
           view.region->offset() % alignment == 0;
  }

  Pointer pointTo(uint32_t at, const ViewT &view) {
    launch.operands.push_back(*view.region);
    return Pointer(at, launch.operands.size() - 1, 0);
  }

  void setNumber(size_t at, int64_t number) {
    auto narrow = static_cast<int32_t>(number);
    std::memcpy(&arguments.bytes[at], &narrow, sizeof(narrow));
  }

  const V1EpilogueT &epilogue;
  const LaunchT &plain;
  LaunchT launch;
  ArgumentsT arguments;
  const ViewT *result = nullptr;
  uint32_t terms = 0;
};

/// Makes a timed choice of each launch with an epilogue and its products.
class Joiner {
public:
  Joiner(ArtifactT &artifact, Epilogues epilogues)
      : artifact(artifact), epilogues(std::move(epilogues)),
        joinedKernels(this->epilogues.size()) {}

  void join(ProgramT &program) {
    Commands joined;
    // Each old command's new number.
    std::vector<uint32_t> numbers;
    for (std::unique_ptr<CommandT> &command : program.commands) {
      for (uint32_t &earlier : command->after)
        earlier = numbers[earlier];
      joined.push_back(std::move(command));
      size_t merged = joinLast(joined);
      numbers.resize(numbers.size() - merged);
      numbers.insert(numbers.end(), merged + 1, joined.size() - 1);
    }
    program.commands = std::move(joined);
    for (const auto &temporary : program.temporaries) {
      temporary->first = numbers[temporary->first];
      temporary->last = numbers[temporary->last];
    }
  }

private:
  /// Returns how many products the last command has taken in.
  size_t joinLast(Commands &commands) {
    LaunchT *plain = commands.back()->operation.AsLaunch();
    size_t products = plain ? std::exchange(plain->v1_joins, 0) : 0;
    if (products == 0 || products >= commands.size() ||
        !epilogues[plain->kernel])
      return 0;
    std::span steps = std::span(commands).last(products + 1);
    const V1EpilogueT &epilogue = *epilogues[plain->kernel];
    JoinedLaunch launch(epilogue, *plain);
    if (!launch.take(steps.first(products)))
      return 0;
    plain->inputs = epilogue.inputs;

    auto whole = std::make_unique<CommandT>();
    whole->label = steps.front()->label;
    whole->operation.Set(launch.finish(getJoinedKernel(plain->kernel)));
    whole->work = addUpWork(steps);
    size_t first = commands.size() - steps.size();
    std::unique_ptr<CommandT> choice =
        makeChoice(steps, std::move(whole), first);
    commands.resize(first);
    commands.push_back(std::move(choice));
    return products;
  }

  std::unique_ptr<WorkT>
  addUpWork(std::span<std::unique_ptr<CommandT>> steps) const {
    auto work = std::make_unique<WorkT>();
    work->kind = steps.front()->work->kind;
    work->dtype = steps.front()->work->dtype;
    for (const auto &step : steps.first(steps.size() - 1)) {
      work->name += step->work->name + " + ";
      work->bytes += step->work->bytes;
      work->flops += step->work->flops;
    }
    const LaunchT &launch = *steps.back()->operation.AsLaunch();
    work->name += artifact.kernels[launch.kernel]->symbol;
    for (const Region &operand : launch.operands)
      work->bytes += static_cast<double>(operand.bytes());
    return work;
  }

  static std::unique_ptr<CommandT>
  makeChoice(std::span<std::unique_ptr<CommandT>> steps,
             std::unique_ptr<CommandT> whole, size_t number) {
    auto command = std::make_unique<CommandT>();
    command->label = whole->label;
    ChoiceT choice;
    choice.timed = true;
    Commands &apart = choice.alternatives.emplace_back(new AlternativeT)->steps;
    std::set<uint32_t> after;
    for (std::unique_ptr<CommandT> &step : steps) {
      for (uint32_t earlier : std::exchange(step->after, {}))
        after.insert(earlier);
      apart.push_back(std::move(step));
    }
    choice.alternatives.emplace_back(new AlternativeT)
        ->steps.push_back(std::move(whole));
    command->after.assign(after.begin(), after.lower_bound(number));
    command->operation.Set(std::move(choice));
    return command;
  }

  uint32_t getJoinedKernel(uint32_t plain) {
    uint32_t &number = joinedKernels[plain];
    if (number != 0)
      return number;
    const V1EpilogueT &epilogue = *epilogues[plain];
    KernelT &kernel = *artifact.kernels.emplace_back(new KernelT);
    kernel.symbol = epilogue.symbol;
    kernel.code_object = epilogue.code_object;
    kernel.blocks = divideUp(epilogue.rows, clusterBlocks * tileRows) *
                    divideUp(epilogue.columns, tileColumns) * clusterBlocks;
    kernel.threads = threads;
    kernel.shared_bytes = sharedBytes;
    kernel.awaits_producers = true;
    kernel.resident_cluster = clusterBlocks;
    return number = artifact.kernels.size() - 1;
  }

  ArtifactT &artifact;
  /// Both by the plain kernel.
  Epilogues epilogues;
  std::vector<uint32_t> joinedKernels;
};

} // namespace

std::optional<std::string> migrateVersion1(ArtifactT &artifact) {
  artifact.version = FormatVersion::Current;
  nameOptimizerState(artifact);
  Epilogues epilogues;
  for (const auto &kernel : artifact.kernels) {
    const auto &epilogue =
        epilogues.emplace_back(std::move(kernel->v1_epilogue));
    if (epilogue && epilogue->code_object < artifact.code_objects.size())
      artifact.code_objects[epilogue->code_object]->is_specific = true;
  }
  // The rest relies on sound commands.
  if (std::optional<std::string> defect = findDefect(artifact))
    return defect;

  Joiner joiner(artifact, std::move(epilogues));
  for (const auto &program : artifact.programs) {
    for (const auto &command : program->commands)
      describeWork(*command);
    joiner.join(*program);
  }
  return std::nullopt;
}

} // namespace quipc::fb
