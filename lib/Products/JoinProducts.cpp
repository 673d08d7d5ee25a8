//===- JoinProducts.cpp - Finds the kernels that can run inside a product -===//
//
// A large product leaves memory nearly idle, and the kernel behind it leaves
// the tensor cores idle. If that kernel reads the product only at its own
// position, each finished tile can go through it while the next is multiplied.
//
// Both stay commands of their own, so the runtime can time either way, and
// other cards need nothing special.
//
//===----------------------------------------------------------------------===//

#include "dialects/Exec/QuantOps.h"
#include "kernels/Arguments.h"
#include "quipc/Analysis/IndexExpr.h"
#include "quipc/Passes.h"
#include "quipc/Support/Epilogue.h"

namespace quipc {
#define GEN_PASS_DEF_JOINPRODUCTSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
namespace products = hopper::products;

/// With fewer tiles than this, no multiprocessor has a next one.
static constexpr int64_t kFewestTiles = 200, kLeastDepth = 512;
/// An epilogue has few registers.
static constexpr size_t kMostOps = 256, kMostLoads = 16;

static SmallVector<int64_t> stridesOf(TypedValue<MemRefType> view) {
  return view.getType().getStridesAndOffset().first;
}

/// The products that add up in one buffer just before `launch`, last first.
static SmallVector<MatmulOp> findChain(LaunchOp launch) {
  SmallVector<MatmulOp> chain;
  for (Operation *op = launch->getPrevNode(); op; op = op->getPrevNode()) {
    if (!isa<CommandOpInterface>(op))
      continue;
    auto product = dyn_cast<MatmulOp>(op);
    if (!product ||
        (!chain.empty() && getBufferOf(product.getOutput()) !=
                               getBufferOf(chain.back().getAddend())))
      break;
    chain.push_back(product);
    if (!product.getAddend() || stridesOf(product.getAddend())[1] == 0)
      return chain;
    if (getBufferOf(product.getAddend()) != getBufferOf(product.getOutput()))
      break;
  }
  return {};
}

/// All but the number of pieces.
static std::optional<Epilogue> describe(MutableArrayRef<MatmulOp> chain) {
  if (chain.empty() || chain.size() > products::mostTerms)
    return std::nullopt;
  MemRefType result = chain.front().getOutput().getType();
  Epilogue epilogue{result.getDimSize(1), result.getDimSize(2), 1,
                    stridesOf(chain.front().getRhs())[1] == 1,
                    result.getElementType().isBF16()};
  int64_t depth = 0;
  for (MatmulOp product : chain) {
    if (stridesOf(product.getLhs())[2] != 1 ||
        (stridesOf(product.getRhs())[1] == 1) != epilogue.hasRhsAlongDepth)
      return std::nullopt;
    depth += product.getLhs().getType().getDimSize(2);
  }
  // No line of a cache may span two tiles.
  if (result.getDimSize(0) != 1 || result.getElementTypeBitWidth() != 16 ||
      epilogue.columns % hopper::panelColumns != 0 || depth < kLeastDepth ||
      result.getNumElements() / products::tileRows / products::tileColumns <
          kFewestTiles)
    return std::nullopt;
  return epilogue;
}

/// Whether threads can run it without meeting.
static bool isSimple(KernelOp kernel) {
  return kernel.getBody()->getOperations().size() <= kMostOps &&
         llvm::range_size(kernel.getOps<LoadOp>()) <= kMostLoads &&
         llvm::none_of(*kernel.getBody(), [](Operation &op) {
           auto reduce = dyn_cast<ReduceOp>(op);
           auto store = dyn_cast<StoreOp>(op);
           return isa<AccumulateOp, HadamardOp, DecodeOp>(op) ||
                  (reduce && reduce.getLevel() == Level::Row) ||
                  (store && store.getLevel() == Level::Row) ||
                  llvm::any_of(op.getResultTypes(), llvm::IsaPred<Float64Type>);
         });
}

/// Whether the kernel's positions are those of one piece, and one thread can
/// take a whole band.
static bool fitsTiles(KernelOp kernel, const Epilogue &epilogue) {
  int64_t width = epilogue.columns / epilogue.pieces,
          tileWidth = products::tileColumns / epilogue.pieces;
  if (kernel.getRows() * kernel.getColumns() != epilogue.rows * width ||
      (epilogue.pieces != 1 && width % tileWidth != 0))
    return false;
  if (kernel.getOps<ReduceOp>().empty())
    return kernel.getRows() == 1 || kernel.getColumns() == width;
  return kernel.getColumns() == width && tileWidth / 2 % kernel.getChunk() == 0;
}

/// Whether it reads the product, and only at its own position in some piece.
static bool readsOwnTile(LaunchOp launch, KernelOp kernel, BufferOp product,
                         const Epilogue &epilogue) {
  int64_t width = epilogue.columns / epilogue.pieces;
  IndexExpr row = IndexExpr::variable(0, epilogue.rows),
            column = IndexExpr::variable(1, width);
  Index own = delinearize(row * width + column,
                          {kernel.getRows(), kernel.getColumns()});
  bool reads = false;
  for (auto [view, memref] :
       llvm::zip(launch.getInputs(), kernel.getMemrefs())) {
    if (getBufferOf(view) != product)
      continue;
    int64_t start =
        cast<MemRefType>(view.getType()).getStridesAndOffset().second;
    for (Operation *user : memref.getUsers()) {
      auto load = cast<LoadOp>(user);
      Index dims;
      for (Value index : load.getIndices()) {
        if (index != kernel.getRow() && index != kernel.getColumn())
          return false;
        dims.push_back(own[index == kernel.getColumn()]);
      }
      IndexExpr shift =
          IndexExpr::fromAffine(load.getMap().getResult(0), dims) + start -
          row * epilogue.columns - column;
      if (!shift.isConstant() || shift.getConstant() % width != 0 ||
          shift.getConstant() < 0 || shift.getConstant() >= epilogue.columns)
        return false;
      reads = true;
    }
  }
  return reads;
}

static void join(LaunchOp launch, KernelOp kernel) {
  SmallVector<MatmulOp> chain = findChain(launch);
  std::optional<Epilogue> epilogue = describe(chain);
  if (!epilogue || !isSimple(kernel))
    return;
  BufferOp product = getBufferOf(chain.front().getOutput());
  if (kernel.getRows() * kernel.getColumns() <
      epilogue->rows * epilogue->columns)
    epilogue->pieces = 2;
  if (product.getSegment() || !fitsTiles(kernel, *epilogue) ||
      !readsOwnTile(launch, kernel, product, *epilogue) ||
      Epilogue::of(kernel).value_or(*epilogue) != epilogue)
    return;
  epilogue->attachTo(kernel);
  launch->setAttr(kJoinsAttr, Builder(launch).getI64IntegerAttr(
                                  static_cast<int64_t>(chain.size())));
}

namespace {
struct JoinProductsPass : quipc::impl::JoinProductsPassBase<JoinProductsPass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>())
      for (LaunchOp launch : function.getOps<LaunchOp>())
        join(launch, symbols.lookup<KernelOp>(launch.getKernel()));
  }
};
} // namespace
