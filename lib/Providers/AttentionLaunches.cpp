//===- AttentionLaunches.cpp - Launches of attention's kernels ------------===//

#include "AttentionLaunches.h"
#include "AttentionSource.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::attention;
using quip::FusedAttentionBackwardOp;
using quip::shapeOf;

/// The rows of a tile of sums.
static constexpr int kSumRows = 64;
/// Blocks share a tile of keys only so that the longest job keeps this many
/// steps.
static constexpr int kFewestSteps = 4;

static int countTiles(int64_t length, int tile) {
  return static_cast<int>(llvm::divideCeilSigned(length, tile));
}

bool quipc::isForDnn(const quip::AnyAttention &op) {
  auto forward = dyn_cast<quip::FusedAttentionOp>(op.op);
  target::Attention sizes = op.getSizes();
  // Its deterministic backward pass would store all scores.
  bool wouldBeQuadratic = sizes.deterministic && (!forward || sizes.hasDropout);
  return op.isPlain() && !(forward && forward.getSink()) && !wouldBeQuadratic &&
         target::findObstacle(
             quip::TargetAttr::of(op.op).findCard().getGeneration(), sizes)
             .empty();
}

AttentionPlan::AttentionPlan(const quip::AnyAttention &op, Family family)
    : op(op), family(family) {
  target::Attention sizes = op.getSizes();
  quip::Band band = op.getBand();
  for (auto [field, number] : {std::pair(&numbers.batches, sizes.batches),
                               {&numbers.heads, sizes.heads},
                               {&numbers.keyHeads, sizes.keyHeads},
                               {&numbers.queries, sizes.queries},
                               {&numbers.keys, sizes.keys},
                               {&numbers.keySize, sizes.size},
                               {&numbers.valueSize, sizes.valueSize},
                               {&numbers.lowest, band.lowest},
                               {&numbers.highest, band.highest}})
    *field = static_cast<int>(number);
  numbers.queryTiles = countTiles(numbers.queries, tileQueries);
  numbers.spansPerBatch =
      op.spans && shapeOf(op.spans)[0] > 1 ? numbers.queries + numbers.keys : 0;
  numbers.scale = static_cast<float>(op.scale);
  numbers.dropThreshold = static_cast<unsigned>(std::ldexp(op.dropout, 32));
  numbers.keepScale = static_cast<float>(1 / (1 - op.dropout));
  keySize =
      static_cast<int>(llvm::alignTo(numbers.keySize, hopper::panelColumns));
  valueSize =
      static_cast<int>(llvm::alignTo(numbers.valueSize, hopper::panelColumns));

  auto backward = dyn_cast<FusedAttentionBackwardOp>(op.op);
  if (!backward) {
    passes = {Pass::Forward};
    if (cast<quip::FusedAttentionOp>(op.op).getBlindIsNan())
      numbers.blindOutput = std::numeric_limits<float>::quiet_NaN();
  } else if (backward.getOfTerm()) {
    passes = {Pass::Term};
    numbers.termParts = static_cast<int>(shapeOf(backward.getResult(0))[0]);
  } else {
    passes = family == Family::HopperJoint
                 ? SmallVector{Pass::Keys}
                 : SmallVector{Pass::Queries, Pass::Keys};
  }
  divideWork();
}

Tiling AttentionPlan::tileForHopper(Pass pass) const {
  Tiling tiling = attention::tileForHopper(pass, keySize, valueSize);
  int64_t groups = int64_t{numbers.batches} * numbers.heads *
                   countTiles(numbers.queries, tileQueries);
  // A warp group is faster with an SM to itself.
  if (pass == Pass::Forward && groups <= countSms())
    tiling.rows = tileQueries;
  return tiling;
}

Tiling AttentionPlan::getTiling(Pass pass) const {
  switch (family) {
  case Family::Cpu:
    return {1, numbers.keys, 0, 0};
  case Family::Portable:
    return tilePortably(pass, keySize, valueSize);
  case Family::Hopper:
    return tileForHopper(pass);
  case Family::HopperJoint:
    return {joint::tileKeys, tileQueries, 0, 0};
  }
  llvm_unreachable("unknown family");
}

int64_t AttentionPlan::countJobs(Pass pass) const {
  Tiling tiling = getTiling(pass);
  if (pass == Pass::Keys)
    return int64_t{numbers.batches} * numbers.keyHeads * numbers.parts *
           countTiles(numbers.keys, tiling.rows);
  int64_t perBatch =
      int64_t{numbers.heads} * countTiles(numbers.queries, tiling.rows);
  return pass == Pass::Term ? perBatch * numbers.termParts *
                                  countTiles(numbers.keys, tiling.columns)
                            : perBatch * numbers.batches;
}

int64_t AttentionPlan::countQueryTiles() const {
  return int64_t{numbers.batches} * numbers.heads * numbers.queryTiles;
}

int64_t AttentionPlan::countKeySums() const {
  return family == Family::HopperJoint && numbers.parts > 1
             ? countJobs(Pass::Keys) / numbers.parts * joint::tileKeys /
                   kSumRows
             : 0;
}

int AttentionPlan::countSms() const {
  return quip::TargetAttr::of(op.op).findCard().limits.multiprocessors;
}

bool AttentionPlan::needsTickets() const {
  return isHopper() && (passes.front() != Pass::Forward ||
                        countJobs(Pass::Forward) > int64_t{2} * countSms());
}

void AttentionPlan::divideWork() {
  int sms = countSms();
  numbers.parts = 1;
  if (passes.back() == Pass::Keys && family != Family::Cpu) {
    // Under a narrow window all jobs are as long. Otherwise it takes short ones
    // to even out the long ones.
    int64_t seen = std::min<int64_t>(int64_t{numbers.highest} - numbers.lowest +
                                         tileQueries,
                                     numbers.queries);
    int enoughJobs = 4 * seen <= numbers.queries ? sms * 5 / 6 : sms * 5 / 3;
    int longest =
        countTiles(seen, tileQueries) * (numbers.heads / numbers.keyHeads);
    numbers.parts = std::max(std::min(static_cast<int>(llvm::divideCeilSigned(
                                          enoughJobs, countJobs(Pass::Keys))),
                                      longest / kFewestSteps),
                             1);
  }
  // With two jobs for each block, a round's short ones even out its long ones.
  auto countRounds = [&](int units, int length, Pass pass) {
    return std::max(
        units / std::max(2 * sms / countTiles(length, getTiling(pass).rows), 1),
        1);
  };
  numbers.queryRounds = countRounds(numbers.batches * numbers.heads,
                                    numbers.queries, passes.front());
  numbers.keyRounds =
      countRounds(numbers.batches * numbers.keyHeads * numbers.parts,
                  numbers.keys, Pass::Keys);
}

int64_t AttentionPlan::divideWorkspace(
    const Arguments &args,
    function_ref<void(const void *field, int64_t offset)> place) const {
  int64_t used = 0;
  auto take = [&](const auto &field, int64_t bytes) {
    if (bytes > 0)
      place(static_cast<const void *>(&field), used);
    used += llvm::alignTo(bytes, qexec::kBufferAlignment);
  };
  constexpr int64_t kWord = 4, kHalf = 2;
  take(args.tickets, needsTickets() ? 2 * kWord : 0);
  if (passes.back() != Pass::Forward)
    take(args.rowTerms, countQueryTiles() * 2 * tileQueries * kWord);
  if (family == Family::HopperJoint) {
    int64_t tileBytes = kWord * kSumRows * keySize;
    take(args.querySums, countQueryTiles() * tileBytes);
    take(args.keySums, countKeySums() * tileBytes);
    take(args.valueSums, countKeySums() * tileBytes);
  } else if (numbers.parts > 1) {
    int64_t columnBytes = kHalf * numbers.batches * numbers.keys *
                          numbers.keyHeads * numbers.parts;
    take(args.keyParts.data, columnBytes * numbers.keySize);
    take(args.valueParts.data, columnBytes * numbers.valueSize);
  }
  return used;
}

int64_t AttentionPlan::getWorkspaceBytes() const {
  return divideWorkspace(numbers, [](const void *, int64_t) {});
}

static std::array<TmaAxis, 4> getAxes(const Tensor &heads, int64_t tileRows) {
  const auto &[shape, strides, offset] = heads.layout;
  return {{{shape[3], strides[3], hopper::panelColumns},
           {shape[1], strides[1], tileRows},
           {shape[2], strides[2], 1},
           {shape[0], strides[0], 1}}};
}

class AttentionPlan::Launcher {
public:
  Launcher(const AttentionPlan &plan, qexec::CallOp call,
           const AttentionSource &source)
      : plan(plan), source(source), call(call), tensors(call) {}

  bool canAddress() const {
    return plan.family == Family::Cpu ||
           llvm::all_of(std::array{&tensors.query, &tensors.key, &tensors.value,
                                   &tensors.output, &tensors.gradOutput,
                                   &tensors.gradQuery, &tensors.gradKey,
                                   &tensors.gradValue},
                        [](const Tensor *heads) {
                          return !*heads || canMap(*heads, getAxes(*heads, 1));
                        });
  }

  Offer launchAll() {
    int64_t sumTiles = plan.countQueryTiles() + 2 * plan.countKeySums();
    if (plan.passes.front() != Pass::Forward && plan.family != Family::Cpu)
      addHelper("prepare", sumTiles);
    else if (plan.needsTickets())
      addHelper("reset", 1);
    for (Pass pass : plan.passes)
      addPass(pass);
    const Arguments &numbers = plan.numbers;
    if (plan.family == Family::HopperJoint)
      addHelper("finish", sumTiles);
    else if (numbers.parts > 1)
      addHelper("join",
                countTiles(int64_t{numbers.batches} * numbers.keys *
                               numbers.keyHeads *
                               (numbers.keySize + numbers.valueSize) / 8,
                           helperThreads));
    return std::move(offer);
  }

private:
  void addHelper(StringRef name, int64_t blocks) {
    ExternalKernel &kernel =
        add("quipc_attention_" + name.str(), blocks, std::nullopt).kernel;
    kernel.threads = helperThreads;
    kernel.source = source.printEnds();
  }

  void addPass(Pass pass) {
    constexpr std::array<StringRef, 4> kNames = {"forward", "queries", "keys",
                                                 "term"};
    StringRef name = plan.family == Family::HopperJoint
                         ? "backward"
                         : kNames[static_cast<size_t>(pass)];
    std::string entry =
        ((plan.isHopper() ? "quipc_attention_" : "quipc_portable_attention_") +
         name)
            .str();
    Offer::Launch &launch = add(entry, plan.countJobs(pass), pass);
    // A profile lists the call's work once.
    launch.isHelper = pass != plan.passes.back();
    ExternalKernel &kernel = launch.kernel;
    Tiling tiling = plan.getTiling(pass);
    StringRef file;
    if (plan.family == Family::Cpu) {
      file = "AttentionOnCpu.h";
      kernel.threads =
          std::min<int64_t>(int64_t{tiling.columns} * plan.keySize, INT32_MAX);
    } else if (plan.family == Family::Portable) {
      file = "AttentionPortable.cu";
      kernel.threads = int64_t{2} * tiling.rows * tiling.shares;
      kernel.sharedBytes =
          countPortableBytes(pass, plan.keySize, plan.valueSize);
    } else {
      bool isJoint = plan.family == Family::HopperJoint;
      file = isJoint              ? "AttentionJoint.cu"
             : pass == Pass::Keys ? "AttentionKeys.cu"
                                  : "AttentionQueries.cu";
      kernel.threads =
          isJoint ? joint::threadsFor(plan.keySize) : hopperThreads;
      kernel.sharedBytes = hopper::sharedBytes;
      kernel.residentCluster = 1;
      kernel.isSpecific = true;
    }
    kernel.source = source.print(pass, tiling.rows, entry, file);
  }

  /// A helper has no pass.
  Offer::Launch &add(std::string entry, int64_t blocks,
                     std::optional<Pass> pass) {
    Offer::Launch &launch = offer.launches.emplace_back();
    launch.inputs = call.getInputs();
    launch.outputs = call.getOutputs();
    if (plan.getWorkspaceBytes() > 0)
      launch.outputs.push_back(call.getWorkspace());
    launch.isHelper = true;
    launch.kernel.entry = std::move(entry);
    launch.kernel.blocks = blocks;
    launch.kernel.contracts = true;
    launch.kernel.awaitsProducers =
        plan.family != Family::Cpu &&
        quip::TargetAttr::of(call).findCard().getGeneration().startsEarly;

    Arguments args;
    KernelArguments arguments(args, launch);
    std::memcpy(&args, &plan.numbers, sizeof(args));
    pointAtTensors(args, arguments);
    plan.divideWorkspace(args, [&](const void *field, int64_t offset) {
      arguments.point(field, call.getWorkspace(), offset);
    });
    if (pass && plan.isHopper())
      mapTensors(*pass, args, arguments);
    launch.arguments = arguments.finish();
    return launch;
  }

  void pointAtTensors(Arguments &args, KernelArguments &arguments) const {
    auto pointAtHeads = [&](Heads &field, const Tensor &tensor) {
      if (ArrayRef<int64_t> strides = tensor.layout.strides; tensor)
        field = {nullptr, strides[0], strides[1], strides[2]};
      arguments.point(&field, tensor);
    };
    pointAtHeads(args.query, tensors.query);
    pointAtHeads(args.key, tensors.key);
    pointAtHeads(args.value, tensors.value);
    pointAtHeads(args.output, tensors.output);
    pointAtHeads(args.gradOutput, tensors.gradOutput);
    pointAtHeads(args.gradQuery, tensors.gradQuery);
    pointAtHeads(args.gradKey, tensors.gradKey);
    pointAtHeads(args.gradValue, tensors.gradValue);
    if (args.parts == 1) {
      pointAtHeads(args.keyParts, tensors.gradKey);
      pointAtHeads(args.valueParts, tensors.gradValue);
    } else {
      auto getDense = [&](int64_t size) {
        int64_t row = size * args.keyHeads * args.parts;
        return Heads{nullptr, row * args.keys, row, size};
      };
      args.keyParts = getDense(args.keySize);
      args.valueParts = getDense(args.valueSize);
    }
    for (auto [field, term] : llvm::zip(args.terms, tensors.terms)) {
      const auto &[shape, strides, offset] = term.layout;
      field = {nullptr, shape[0] > 1 ? strides[0] : 0,
               shape[1] > 1 ? strides[1] : 0};
      arguments.point(&field, term);
    }
    auto point = [&](const auto &field, const Tensor &tensor) {
      arguments.point(static_cast<const void *>(&field), tensor);
    };
    point(args.spans, tensors.spans);
    point(args.stats, tensors.stats);
    point(args.sink, tensors.sink);
    point(args.gradTerm, tensors.gradTerm);
    point(args.seed, tensors.seed);
  }

  void mapTensors(Pass pass, Arguments &args,
                  KernelArguments &arguments) const {
    Tiling tiling = plan.getTiling(pass);
    auto map = [&](hopper::TensorMap &field, const Tensor &tensor,
                   bool isOfKeys) {
      if (tensor)
        arguments.map(&field, tensor,
                      getAxes(tensor, isOfKeys == (pass == Pass::Keys)
                                          ? tiling.rows
                                          : tiling.columns));
    };
    map(args.queryMap, tensors.query, false);
    map(args.keyMap, tensors.key, true);
    map(args.valueMap, tensors.value, true);
    map(args.gradOutputMap, tensors.gradOutput, false);
  }

  const AttentionPlan &plan;
  const AttentionSource &source;
  mutable qexec::CallOp call;
  AttentionTensors tensors;
  Offer offer;
};

FailureOr<std::vector<Offer>> AttentionPlan::offer(qexec::CallOp call) const {
  FailureOr<AttentionSource> source =
      AttentionSource::of(op, keySize, valueSize);
  if (failed(source))
    return failure();
  Launcher launcher(*this, call, *source);
  return launcher.canAddress() ? std::vector{launcher.launchAll()}
                               : std::vector<Offer>();
}
