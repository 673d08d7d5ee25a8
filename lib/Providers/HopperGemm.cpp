//===- HopperGemm.cpp - Sums of GEMMs, with an epilogue, on sm_90 ---------===//
//
// kernels/Products.h is the kernel. If the launch behind the GEMMs reads their
// sum only at its own position, each finished tile can go through it while the
// next is multiplied. The kernel can also do side jobs for later ones.
//
//===----------------------------------------------------------------------===//

#include "BuiltIn.h"
#include "SideJobs.h"
#include "dialects/Exec/QuantOps.h"
#include "dialects/Quip/Codecs.h"
#include "dialects/Quip/FixedPointOps.h"
#include "dialects/Quip/Fp8Ops.h"
#include "kernels/Arguments.h"
#include "quipc/Analysis/IndexExpr.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Providers/KernelArguments.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
namespace products = hopper::products;

/// With fewer tiles, cuBLASLt's smaller ones fill the card better.
static constexpr int64_t kFewestTiles = 64;
/// With less, no SM has a next tile behind which an epilogue could hide.
static constexpr int64_t kFewestEpilogueTiles = 200, kLeastEpilogueDepth = 512;
/// An epilogue has few registers.
static constexpr size_t kMostOps = 256, kMostLoads = 16;
/// For each element of its side jobs. A shorter kernel would hide little of
/// them.
static constexpr int64_t kFewestProductsPerElement = 128;

//===----------------------------------------------------------------------===//
// The GEMMs
//===----------------------------------------------------------------------===//

using Axes = std::array<TmaAxis, 2>;

static Axes getAxes(const Tensor &matrix, int64_t boxRows,
                    bool isTransposed = false) {
  const auto &[shape, strides, offset] = matrix.layout;
  size_t inner = isTransposed ? 1 : 2, outer = 3 - inner;
  return {{{shape[inner], strides[inner], countPanelColumns(matrix)},
           {shape[outer], strides[outer], boxRows}}};
}

static bool hasRhsAlongDepth(const GemmTensors &term) {
  return term.rhs.layout.strides[1] == 1;
}
static Axes getLhsAxes(const GemmTensors &term) {
  return getAxes(term.lhs, products::tileRows);
}
static Axes getRhsAxes(const GemmTensors &term) {
  return getAxes(term.rhs, hopper::panelColumns, hasRhsAlongDepth(term));
}
static Axes getResultAxes(const GemmTensors &term) {
  return getAxes(term.result, products::storedRows);
}

static bool isOfBytes(const GemmTensors &term) { return bool(term.lhsScales); }

static bool isTerm(Operation *step) {
  auto call = dyn_cast<CallOp>(step);
  if (!call)
    return false;
  auto scaled = dyn_cast<quip::ScaledMatmulOp>(*call.getOp());
  return scaled ? scaled.scalesRows()
                : isa<quip::MatmulOp, quip::FixedMatmulOp>(*call.getOp());
}

namespace {
/// GEMMs that add up in one result, which starts from zeros or a row of biases,
/// or beside an 8-bit term from any addend.
struct Sum {
  /// Of the calls that `steps` begin with, if the kernel takes them all.
  static std::optional<Sum> match(Steps steps) {
    Sum sum;
    for (Operation *step : steps.take_while(isTerm))
      sum.terms.emplace_back(cast<CallOp>(step));
    if (sum.terms.empty() || sum.terms.size() > products::mostTerms ||
        !llvm::all_of(sum.terms, [&](const GemmTensors &term) {
          return sum.canTake(term);
        }))
      return std::nullopt;
    return sum;
  }

  bool hasBytes() const { return llvm::any_of(terms, isOfBytes); }
  StringRef getByteKind() const {
    return terms.front().lowBytes ? "FixedPoint" : hasBytes() ? "Fp8" : "None";
  }
  /// Whether the 16-bit terms have.
  bool hasRhsAlongDepth() const {
    const GemmTensors *half = llvm::find_if_not(terms, isOfBytes);
    return half == terms.end() || ::hasRhsAlongDepth(*half);
  }
  const Tensor &getResult() const { return terms.front().result; }
  int64_t getRows() const { return getResult().layout.shape[1]; }
  int64_t getColumns() const { return getResult().layout.shape[2]; }
  int64_t getDepth() const {
    int64_t depth = 0;
    for (const GemmTensors &term : terms)
      depth += term.lhs.layout.shape[2];
    return depth;
  }
  int64_t countTiles(int64_t tileRows) const {
    return llvm::divideCeilSigned(getRows(), tileRows) *
           llvm::divideCeilSigned(getColumns(), products::tileColumns);
  }

  SmallVector<GemmTensors, products::mostTerms> terms;

private:
  bool canTake(const GemmTensors &term) const {
    const GemmTensors &first = terms.front();
    return term.result.view.getType() == first.result.view.getType() &&
           (!first.lowBytes || &term == &first) &&
           term.result.layout.shape[0] == 1 &&
           quip::isHalf(term.result.getElement()) &&
           (hasBytes() || countTiles(products::tileRows) >= kFewestTiles) &&
           (isOfBytes(term) ||
            ::hasRhsAlongDepth(term) == hasRhsAlongDepth()) &&
           canMap(term.lhs, getLhsAxes(term)) &&
           canMap(term.rhs, getRhsAxes(term)) &&
           canMap(term.result, getResultAxes(term)) &&
           (&term != &first || !term.addend ||
            ((hasBytes() || !term.addend.layout.isDense()) &&
             canMap(term.addend, getAxes(term.addend, 1).front())));
  }
};
} // namespace

//===----------------------------------------------------------------------===//
// The epilogue
//===----------------------------------------------------------------------===//

/// Whether threads can run it without meeting.
static bool isSimple(KernelOp kernel) {
  return kernel.getBody()->getOperations().size() <= kMostOps &&
         llvm::range_size(kernel.getOps<LoadOp>()) <= kMostLoads &&
         llvm::none_of(*kernel.getBody(), [](Operation &op) {
           auto reduce = dyn_cast<ReduceOp>(op);
           auto store = dyn_cast<StoreOp>(op);
           return isa<AccumulateOp, HadamardOp, DecodeOp>(op) ||
                  (reduce && reduce.isOverRow()) ||
                  (store && store.getLevel() == Level::Row) ||
                  llvm::any_of(op.getResultTypes(), llvm::IsaPred<Float64Type>);
         });
}

/// A gated activation reads both halves of each row.
static int64_t countPieces(KernelOp kernel, const Sum &sum) {
  return kernel.getRows() * kernel.getColumns() <
                 sum.getRows() * sum.getColumns()
             ? 2
             : 1;
}

/// Whether the kernel's positions are those of one piece, and one thread can
/// take a whole band.
static bool fitsTiles(KernelOp kernel, const Sum &sum) {
  int64_t pieces = countPieces(kernel, sum), width = sum.getColumns() / pieces,
          tileWidth = products::tileColumns / pieces;
  if (kernel.getRows() * kernel.getColumns() != sum.getRows() * width ||
      (pieces != 1 && width % tileWidth != 0))
    return false;
  if (kernel.getOps<ReduceOp>().empty())
    return kernel.getRows() == 1 || kernel.getColumns() == width;
  return kernel.getColumns() == width && tileWidth / 2 % kernel.getChunk() == 0;
}

/// Whether it reads the sum only at its own position in some piece.
static bool readsOwnTile(LaunchOp launch, KernelOp kernel, const Sum &sum) {
  int64_t columns = sum.getColumns(),
          width = columns / countPieces(kernel, sum);
  IndexExpr row = IndexExpr::variable(0, sum.getRows()),
            column = IndexExpr::variable(1, width);
  Index own = delinearize(row * width + column,
                          {kernel.getRows(), kernel.getColumns()});
  for (auto [view, memref] :
       llvm::zip(launch.getInputs(), kernel.getMemrefs())) {
    if (getBufferOf(view) != getBufferOf(sum.getResult().view))
      continue;
    for (Operation *user : memref.getUsers()) {
      auto load = cast<LoadOp>(user);
      Index dims;
      for (Value index : load.getIndices()) {
        if (index != kernel.getRow() && index != kernel.getColumn())
          return false;
        dims.push_back(own[index == kernel.getColumn()]);
      }
      IndexExpr shift =
          IndexExpr::fromAffine(load.getMap().getResult(0), dims) +
          getLayoutOf(view).offset - row * columns - column;
      if (!shift.isConstant() || shift.getConstant() % width != 0 ||
          shift.getConstant() < 0 || shift.getConstant() >= columns)
        return false;
    }
  }
  return true;
}

static bool canRunOnTiles(LaunchOp launch, KernelOp kernel, const Sum &sum) {
  // No line of a cache may span two tiles.
  return sum.getColumns() % hopper::panelColumns == 0 &&
         sum.getDepth() >= kLeastEpilogueDepth &&
         sum.getRows() * sum.getColumns() / products::tileRows /
                 products::tileColumns >=
             kFewestEpilogueTiles &&
         isSimple(kernel) && fitsTiles(kernel, sum) &&
         readsOwnTile(launch, kernel, sum);
}

//===----------------------------------------------------------------------===//
// Side jobs
//===----------------------------------------------------------------------===//

static void describe(ArrayRef<SideJob> jobs, products::Arguments &args,
                     KernelArguments &arguments) {
  for (const SideJob &job : jobs) {
    products::SideJob &own = args.jobs[args.jobCount++];
    for (auto [field, part] : llvm::zip(own.parts, job.inputs))
      arguments.point(static_cast<const void *>(&field), part);
    arguments.point(static_cast<const void *>(&own.matrix), job.matrix);
    own.groups = job.countElements() / quip::kDecodedGroup;
    own.rows = static_cast<int>(job.rows);
    own.columns = static_cast<int>(job.columns);
    own.firstChunk = args.chunks;
    args.chunks += job.chunks;
  }
}

//===----------------------------------------------------------------------===//
// The kernel
//===----------------------------------------------------------------------===//

static constexpr const char *kText = R"(#define QUIPC_BF16 {0}
#include "Products.h"
{1}
namespace products = quipc::hopper::products;
extern "C" __global__ void __launch_bounds__(products::threads, 1) __cluster_dims__(products::clusterBlocks)
{2}(const __grid_constant__ products::Arguments args{3}) {{
  products::Block<quipc::hopper::{4}, {5}, {6}, products::Bytes::{8}>(args).run([&](int tile, int thread) {{ {7} }{9});
}
)";

namespace {
/// What fills kText. The defaults give a plain sum of bf16 GEMMs.
struct Variant {
  std::string print() const {
    return llvm::formatv(kText, int{isBf16}, definitions, entry, parameters,
                         hasRhsAlongDepth ? "Depth" : "Width", pieces,
                         !call.empty(), call, byteKind, helper);
  }

  bool hasRhsAlongDepth, isBf16 = true;
  StringRef byteKind = "None";
  int64_t pieces = 1;
  std::string entry = "quipc_products", definitions = {}, parameters = {},
              call = {}, helper = {};
};
} // namespace

/// With `tile`, it runs `epilogue` on each finished tile.
static ExternalKernel describeKernel(const Sum &sum, ArrayRef<SideJob> jobs,
                                     KernelOp epilogue = {},
                                     const EpilogueSource &tile = {}) {
  Variant variant = {sum.hasRhsAlongDepth(),
                     sum.getResult().getElement().isBF16(), sum.getByteKind()};
  if (epilogue || !jobs.empty())
    variant.definitions = "#include \"Prelude.h\"\n" + tile.text +
                          (jobs.empty() ? "" : jobs.front().text);
  if (epilogue) {
    variant.pieces = countPieces(epilogue, sum);
    variant.entry = ("joined_" + epilogue.getName()).str();
    variant.parameters = ", " + tile.parameters;
    variant.call = ("tile_" + epilogue.getName() + "(").str();
    for (size_t number : llvm::seq(epilogue.getMemrefs().size()))
      variant.call += llvm::formatv("p{0}, ", number);
    variant.call += "tile, thread);";
  }
  if (!jobs.empty()) {
    // A joined kernel's name must end in its epilogue's.
    variant.entry += epilogue ? "" : "_" + jobs.front().kind.str();
    variant.helper = ", [](const products::SideJob &job, u32 chunk) { "
                     "runChunk(job, chunk); }";
  }
  return {.entry = variant.entry,
          .source = variant.print(),
          .blocks = sum.countTiles(int64_t{products::clusterBlocks} *
                                   products::tileRows) *
                    products::clusterBlocks,
          .threads = products::threads,
          .sharedBytes = hopper::sharedBytes,
          .residentCluster = products::clusterBlocks,
          .isSpecific = true,
          .awaitsProducers = true,
          .contracts = !epilogue && jobs.empty()};
}

static Offer makeOffer(const Sum &sum, ArrayRef<SideJob> jobs,
                       ExternalKernel kernel, LaunchOp epilogue = {}) {
  const GemmTensors &first = sum.terms.front();
  Offer::Launch launch = {std::move(kernel), {}, {first.result.view}};
  for (const GemmTensors &term : sum.terms) {
    for (const Tensor *input :
         {&term.lhs, &term.rhs, &term.lhsScales, &term.rhsScale, &term.lowBytes,
          &term.rowOffsets, &term.columnOffsets})
      if (*input)
        launch.inputs.push_back(input->view);
  }
  if (first.addend)
    launch.inputs.push_back(first.addend.view);
  for (const SideJob &job : jobs) {
    launch.inputs.append(job.inputs);
    launch.outputs.push_back(job.matrix);
  }
  if (epilogue) {
    llvm::append_range(launch.inputs, epilogue.getInputs());
    llvm::append_range(launch.outputs, epilogue.getOutputs());
  }

  products::Arguments args;
  KernelArguments arguments(args, launch);
  arguments.map(&args.result, first.result, getResultAxes(first));
  arguments.point(static_cast<const void *>(first.addend.layout.isDense()
                                                ? &args.addend
                                                : &args.bias),
                  first.addend);
  args.rows = static_cast<int>(sum.getRows());
  args.columns = static_cast<int>(sum.getColumns());
  auto addTerm = [&](const GemmTensors &term) {
    arguments.map(&args.lhs[args.terms], term.lhs, getLhsAxes(term));
    arguments.map(&args.rhs[args.terms], term.rhs, getRhsAxes(term));
    args.depths[args.terms++] = static_cast<int>(term.lhs.layout.shape[2]);
  };
  for (const GemmTensors &term :
       llvm::make_filter_range(sum.terms, isOfBytes)) {
    products::Scales &scales = args.scales[args.byteTerms++];
    arguments.point(static_cast<const void *>(&scales.ofRows), term.lhsScales);
    arguments.point(static_cast<const void *>(&scales.ofAll), term.rhsScale);
    addTerm(term);
  }
  if (first.lowBytes) {
    GemmTensors low = first;
    low.lhs = first.lowBytes;
    addTerm(low);
    ++args.byteTerms;
    arguments.point(static_cast<const void *>(&args.rowOffsets),
                    first.rowOffsets);
    arguments.point(static_cast<const void *>(&args.bias), first.columnOffsets);
  }
  for (const GemmTensors &term : sum.terms)
    if (!isOfBytes(term))
      addTerm(term);
  describe(jobs, args, arguments);
  launch.arguments =
      arguments.finish(epilogue ? epilogue->getOperands() : ValueRange());
  return {.launches = {std::move(launch)},
          .steps = sum.terms.size() + jobs.size() + (epilogue ? 1 : 0),
          .isContender = true};
}

namespace {
class HopperGemm : public Provider {
public:
  static constexpr StringLiteral kName = "hopper-gemm";
  using Provider::Provider;

  bool canJoin(Steps steps, SymbolTable &symbols) override {
    std::optional<Sum> sum = Sum::match(steps);
    // A deterministic step has no contenders.
    if (!sum || target.getDeterministic())
      return false;
    Steps rest = steps.drop_front(sum->terms.size());
    if (rest.empty())
      return true;
    // The runtime times only what writes to temporaries.
    if (getBufferOf(sum->getResult().view).getSegment())
      return false;
    rest = rest.drop_front(takeJobs(rest, *sum, symbols).size());
    if (rest.size() != 1)
      return rest.empty();
    auto launch = dyn_cast<LaunchOp>(rest.front());
    return launch &&
           canRunOnTiles(launch, symbols.lookup<KernelOp>(launch.getKernel()),
                         *sum);
  }

  FailureOr<std::vector<Offer>> offer(Steps steps,
                                      SymbolTable &symbols) override {
    std::vector<Offer> offers;
    std::optional<Sum> sum = Sum::match(steps);
    if (!sum || target.getBackend() != Backend::Cuda)
      return offers;
    // No library scales rows.
    if (isOfBytes(sum->terms.front())) {
      Sum first = *Sum::match(steps.front());
      offers.push_back(makeOffer(first, {}, describeKernel(first, {})));
      offers.back().isContender = false;
    }
    Steps rest = steps.drop_front(sum->terms.size());
    SmallVector<SideJob, 1> jobs = takeJobs(rest, *sum, symbols);
    if (offers.empty() || sum->terms.size() + jobs.size() > 1)
      offers.push_back(makeOffer(*sum, jobs, describeKernel(*sum, jobs)));
    auto launch = rest.size() > jobs.size()
                      ? dyn_cast<LaunchOp>(rest[jobs.size()])
                      : LaunchOp();
    if (!launch)
      return offers;
    // Another provider may have asked for this epilogue.
    auto kernel = symbols.lookup<KernelOp>(launch.getKernel());
    if (!canRunOnTiles(launch, kernel, *sum))
      return offers;
    auto [tile, isNew] =
        tiles.try_emplace({kernel, sum->getResult().view.getType()});
    if (isNew)
      tile->second =
          emitEpilogue(kernel, sum->getColumns(), countPieces(kernel, *sum));
    if (failed(tile->second))
      return failure();
    offers.push_back(makeOffer(
        *sum, jobs, describeKernel(*sum, jobs, kernel, *tile->second), launch));
    return offers;
  }

  /// A bf16 layer's forward and backward products.
  std::vector<StockKernel> listStockKernels() override {
    auto describe = [](bool hasRhsAlongDepth) -> StockKernel {
      return {Variant{hasRhsAlongDepth}.print(), /*isSpecific=*/true,
              /*contracts=*/true};
    };
    return {describe(true), describe(false)};
  }

private:
  std::optional<SideJob> describeJob(Operation *step, SymbolTable &symbols) {
    if (auto call = dyn_cast<CallOp>(step))
      return describeFp8Job(call);
    KernelOp kernel = findDecode(step, symbols);
    if (!kernel)
      return std::nullopt;
    auto [text, isNew] = decoders.try_emplace(kernel);
    if (isNew)
      text->second = emitChunkDecoder(kernel);
    auto launch = cast<LaunchOp>(step);
    SideJob job = {"decoding", text->second, launch.getInputs(),
                   launch.getOutputs().front()};
    job.chunks = llvm::divideCeilSigned(
        job.countElements(), quip::kDecodedGroup * products::chunkGroups);
    return job;
  }

  /// Those that `steps` begin with, as far as the kernel takes them.
  SmallVector<SideJob, 1> takeJobs(Steps steps, const Sum &sum,
                                   SymbolTable &symbols) {
    SmallVector<SideJob, 1> jobs;
    int64_t room = sum.getRows() * sum.getColumns() * sum.getDepth() /
                   kFewestProductsPerElement;
    for (Operation *step : steps.take_front(products::mostJobs)) {
      std::optional<SideJob> job = describeJob(step, symbols);
      if (!job || job->countElements() > room ||
          job->inputs.size() > products::mostParts ||
          (!jobs.empty() && job->text != jobs.front().text))
        break;
      room -= job->countElements();
      jobs.push_back(std::move(*job));
    }
    return jobs;
  }

  DenseMap<KernelOp, std::string> decoders;
  /// By kernel and the sum's type. Layers repeat them.
  DenseMap<std::pair<KernelOp, Type>, FailureOr<EpilogueSource>> tiles;
};
} // namespace

void quipc::registerHopperGemm(DialectRegistry &registry) {
  Providers::add<HopperGemm>(registry);
}
