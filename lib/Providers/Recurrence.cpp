//===- Recurrence.cpp - Recurrences on any GPU, and on the CPU ------------===//

#include "BuiltIn.h"
#include "dialects/Quip/RecurrenceOps.h"
#include "kernels/RecurrenceArguments.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Providers/KernelArguments.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using namespace quipc::recurrence;
using llvm::formatv;

static constexpr const char *kChunkedText = R"(#define QUIPC_BF16 {0}
#include "{1}"
{2}
extern "C" __global__ void __launch_bounds__({3}, {4})
quipc_recurrence_{5}(const __grid_constant__ Problem problem) {{
  quipc::hopper::awaitProducers();
  chunked::{5}<form>(problem);
}
)";

static constexpr const char *kPlainText = R"(#include "Prelude.h"
#include "RecurrenceArguments.h"
#include "RecurrencePlain.h"
{0}
extern "C" __global__ void __launch_bounds__(plain::blockThreads)
quipc_recurrence_plain(const __grid_constant__ Problem problem) {{
  plain::work<form, {1}>(problem);
}
)";

static constexpr const char *kHostText = R"({0}
extern "C" void quipc_recurrence(void *const *p, long first, long last) {{
  while (first < last)
    plain::workAlone<form, {1}>(*static_cast<const Problem *>(p[0]), first++);
}
)";

/// The plain kernel works on fewer heads at once rather than take more.
static constexpr int64_t kMostPlainBytes = 256 << 20;

namespace {
/// Either pass, and what its kernels need before buffers are placed.
struct Direction {
  static std::optional<Direction> of(Operation *op) {
    if (auto backward = dyn_cast<RecurrenceBackwardOp>(op))
      return Direction(backward.getNamedOperands(), true);
    if (auto forward = dyn_cast<RecurrenceOp>(op))
      return Direction(forward.getNamedOperands(), false);
    return std::nullopt;
  }

  Direction(const RecurrenceOperands &operands, bool isBackward)
      : operands(operands), form{static_cast<int>(operands.getKeySize()),
                                 static_cast<int>(operands.getValueSize()),
                                 static_cast<bool>(operands.rate),
                                 operands.decaysByKey(), isBackward},
        length(static_cast<int>(operands.getLength())),
        span(static_cast<int>(std::ceil(std::sqrt(length)))) {}

  int64_t countChunks() const {
    return operands.countSequences() *
           llvm::divideCeilSigned(length, chunked::panelSize);
  }
  int64_t getWorkerBytes() const {
    return plain::countStates(form, length, span) * form.keySize *
           form.valueSize * elementBytes(elementOf(operands.decay));
  }
  /// Where there are chunks, the plain kernel makes do with their workspace.
  int64_t getWorkspaceBytes() const {
    return std::max(getWorkerBytes(),
                    operands.isChunkable()
                        ? countChunks() * chunked::Layout(form).recordBytes
                        : std::min(operands.countSequences() * getWorkerBytes(),
                                   kMostPlainBytes));
  }
  int64_t countWorkers() const {
    return std::min(operands.countSequences(),
                    getWorkspaceBytes() / getWorkerBytes());
  }

  std::string printForm() const {
    return formatv("using namespace quipc::recurrence;\n"
                   "constexpr Form form = {{{0}, {1}, {2}, {3}, {4}};",
                   form.keySize, form.valueSize, form.isDelta, form.decaysByKey,
                   form.isBackward);
  }

  RecurrenceOperands operands;
  Form form;
  int length, span;
};

class Launcher : Direction {
public:
  Launcher(const Direction &direction, qexec::CallOp call)
      : Direction(direction), call(call) {
    auto find = [&](Value value) { return findTensor(call, value); };
    rows = {find(operands.query), find(operands.key), find(operands.value)};
    dense = {find(operands.decay), find(operands.rate),
             Tensor(call.getOutputs().front())};
    dense.back() = Tensor(call.getWorkspace());
    if (auto backward = dyn_cast<RecurrenceBackwardOp>(*call.getOp())) {
      rows.back() = find(backward.getGradOutput());
      std::array<Value, 5> gradients = {
          backward.getGradValue(), backward.getGradQuery(),
          backward.getGradKey(), backward.getGradDecay(),
          backward.getGradRate()};
      llvm::transform(gradients, &dense[2], find);
    }
  }

  Offer offerForHost() const {
    int64_t work = int64_t{length} * form.keySize * form.valueSize;
    std::string entry = formatv(kHostText, printForm(),
                                getMemoryType(elementOf(operands.value)));
    return {{makeLaunch({.entry = "quipc_recurrence",
                         .source = getPrelude(Backend::Cpu) +
                                   readKernelFile("RecurrenceArguments.h") +
                                   readKernelFile("RecurrencePlain.h") + entry,
                         .blocks = countWorkers(),
                         .threads = std::min<int64_t>(work, 1 << 20)})}};
  }

  Offer offerForGpu() const {
    auto isAligned = [](const Tensor &tensor) {
      return !tensor || tensor.isAligned(16);
    };
    if (!operands.isChunkable() || !llvm::all_of(rows, isAligned) ||
        !llvm::all_of(ArrayRef(dense).slice(2, 3), isAligned))
      return {{launchPlain()}};

    chunked::Layout layout(form);
    Offer offer;
    offer.launches.push_back(launchChunked("Prepare", "prepare", countChunks(),
                                           chunked::threads, 4,
                                           layout.prepareBytes));
    offer.launches.push_back(launchChunked(
        "Scan", "scan",
        operands.countSequences() * layout.valuePanels * (1 + form.isBackward),
        chunked::scanThreads, 1, layout.scanBytes));
    if (form.isBackward)
      offer.launches.push_back(launchChunked("Gradients", "differentiate",
                                             countChunks(), chunked::threads, 3,
                                             layout.gradientBytes));
    offer.launches.front().isHelper = true;
    offer.launches.back().isHelper = form.isBackward;
    return offer;
  }

private:
  Offer::Launch makeLaunch(ExternalKernel kernel) const {
    qexec::CallOp own = call;
    Offer::Launch launch = {std::move(kernel), own.getInputs(),
                            own.getOutputs()};
    launch.outputs.push_back(own.getWorkspace());
    Problem problem;
    KernelArguments arguments(problem, launch);
    ArrayRef<int64_t> keys = shapeOf(operands.key);
    problem.batches = static_cast<int>(keys[0]);
    problem.length = length;
    problem.heads = static_cast<int>(operands.getHeads());
    problem.groups = static_cast<int>(keys[2]);
    problem.workers = static_cast<int>(countWorkers());
    problem.span = span;
    for (auto [field, tensor] :
         llvm::zip_equal(std::array{&problem.query, &problem.key,
                                    &problem.value, &problem.gradOutput},
                         rows)) {
      if (ArrayRef<int64_t> strides = tensor.layout.strides; tensor)
        *field = {nullptr, strides[0], strides[1], strides[2]};
      arguments.point(static_cast<const void *>(&field->data), tensor);
    }
    std::array<const void *const *, 8> pointers = {
        &problem.decay,     &problem.rate,     &problem.output,
        &problem.gradQuery, &problem.gradKey,  &problem.gradDecay,
        &problem.gradRate,  &problem.workspace};
    for (auto [field, tensor] : llvm::zip_equal(pointers, dense))
      arguments.point(static_cast<const void *>(field), tensor);
    launch.arguments = arguments.finish();
    return launch;
  }

  Offer::Launch launchPlain() const {
    // Lone workers are few and slow, so they spread over many multiprocessors.
    int64_t team = plain::countTeam(form),
            threads = std::max<int64_t>(team, 32);
    return makeLaunch(
        {.entry = "quipc_recurrence_plain",
         .source = formatv(kPlainText, printForm(),
                           getMemoryType(elementOf(operands.value))),
         .blocks = llvm::divideCeilSigned(countWorkers() * team, threads),
         .threads = threads,
         .contracts = true});
  }

  /// `resident` blocks must fit a multiprocessor's registers.
  Offer::Launch launchChunked(StringRef file, StringRef function,
                              int64_t blocks, int64_t threads, int resident,
                              int64_t sharedBytes) const {
    return makeLaunch(
        {.entry = ("quipc_recurrence_" + function).str(),
         .source =
             formatv(kChunkedText, int{elementOf(operands.value).isBF16()},
                     ("Recurrence" + file + ".h").str(), printForm(), threads,
                     resident, function),
         .blocks = blocks,
         .threads = threads,
         .sharedBytes = sharedBytes,
         .awaitsProducers = true,
         .contracts = true});
  }

  qexec::CallOp call;
  /// In the order of the fields of a Problem.
  std::array<Tensor, 4> rows;
  std::array<Tensor, 8> dense;
};

struct Recurrence : Provider {
  static constexpr StringLiteral kName = "recurrence";
  using Provider::Provider;

  int64_t getWorkspaceBytes(LibraryOpInterface op) override {
    std::optional<Direction> direction = Direction::of(op);
    return direction ? direction->getWorkspaceBytes() : 0;
  }

  FailureOr<std::vector<Offer>> offer(Steps steps, SymbolTable &) override {
    auto call = cast<qexec::CallOp>(steps.front());
    std::vector<Offer> offers;
    if (std::optional<Direction> direction = Direction::of(call.getOp())) {
      Launcher launcher(*direction, call);
      offers.push_back(target.getBackend() == Backend::Cpu
                           ? launcher.offerForHost()
                           : launcher.offerForGpu());
    }
    return offers;
  }
};
} // namespace

void quipc::registerRecurrence(DialectRegistry &registry) {
  Providers::add<Recurrence>(registry);
}
