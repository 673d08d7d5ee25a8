//===- ChooseRoots.cpp - Which values get memory --------------------------===//
//
// A root that only its own kernel reads is never stored, so choosing one too
// many costs little.
//
//===----------------------------------------------------------------------===//

#include "Pieces.h"
#include "Roots.h"
#include "dialects/Quip/QuantOps.h"
#include "dialects/Quip/ShardOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"

namespace quipc {
#define GEN_PASS_DEF_CHOOSEROOTSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Costs are roughly instructions per element.
static constexpr int64_t kCostOfFunction = 8, kMostRepeatedCost = 48,
                         kMostCost = 128;
static constexpr size_t kMostReads = 12;
static constexpr int64_t kMostPaths = 256;
/// A kernel over this many elements takes far longer than a launch.
static constexpr int64_t kManyElements = 1 << 22;

static int64_t getCost(Operation *op) {
  if (isView(op) || isa<ConstantOp>(op))
    return 0;
  return op->hasTrait<SpecialFunction>() ? kCostOfFunction : 1;
}

/// The value of which `value` is a rearrangement or a widening.
static Value findSmallestForm(Value value, const DenseSet<Value> &roots) {
  while (!roots.contains(value)) {
    Operation *op = value.getDefiningOp();
    bool widens =
        isa<ConvertOp>(op) && bytesOf(op->getOperand(0)) < bytesOf(value);
    if (!widens && !isa<ReshapeOp, TransposeOp, BroadcastOp>(op))
      break;
    value = op->getOperand(0);
  }
  return value;
}

/// Whether the neighbours in a view are none in its base.
static bool hasGaps(Value view) {
  std::optional<StridedLayout> layout = getLayoutIn(view, stripViews(view));
  for (int64_t dim : llvm::reverse(llvm::seq(layout ? rankOf(view) : 0)))
    if (layout->shape[dim] > 1)
      return layout->strides[dim] > 1;
  return false;
}

/// Has each reader of `matrix`, a decode or a view of one, decode it anew just
/// before, so that no decoded weight waits in memory.
static void decodeAtEachUse(Value matrix, DecodeOp decode) {
  for (OpOperand &use : llvm::make_early_inc_range(matrix.getUses())) {
    if (isView(use.getOwner())) {
      decodeAtEachUse(use.getOwner()->getResult(0), decode);
      continue;
    }
    IRMapping parts;
    parts.map(decode.getParts(), decode.getParts());
    use.set(Inserter(use.getOwner()).cloneComputation(matrix, parts));
  }
}

namespace {
/// What it takes to compute a value from roots.
struct Recipe {
  int64_t getCost() const {
    return llvm::sum_of(llvm::map_range(ops, ::getCost));
  }
  int64_t getBytes() const {
    return llvm::sum_of(llvm::make_second_range(bytesRead));
  }
  /// At how many places a kernel may have to compute the same op. Each write to
  /// a slice of a tensor doubles that.
  int64_t countPaths() const {
    return std::max<int64_t>(llvm::sum_of(llvm::make_second_range(paths)), 1);
  }

  llvm::SmallPtrSet<Operation *, 4> ops;
  /// By the nearest ops that read at other places than their own.
  llvm::SmallDenseMap<Operation *, int64_t> paths;
  llvm::SmallDenseMap<Value, int64_t> bytesRead;
};

class RootChooser {
public:
  DenseSet<Value> run(func::FuncOp function) {
    for (Operation &op : function.front())
      addRequiredRoots(&op);
    eraseDeadOps(function);
    for (Operation &op : function.front()) {
      // Or the logits of all a head's chunks would wait for the last one.
      if (isa<ConcatOp>(op))
        for (Value piece : op.getOperands())
          if (gathersFromLargeValue(piece))
            cut(piece);
      if (op.getNumResults() == 1 && !roots.contains(op.getResult(0)))
        addProfitableRoots(&op);
      else if (isa<RandomBitsOp>(op))
        cutIfCostly(op.getOperand(0));
    }
    return std::move(roots);
  }

private:
  void addRequiredRoots(Operation *op) {
    if (isAlwaysRoot(op) || isa<DecodeOp, HadamardOp>(op) || isByPiece(op))
      roots.insert_range(op->getResults());
    // It works in its operand's memory, which a view does not have.
    if (op->hasTrait<Collective>() && isView(op->getOperand(0).getDefiningOp()))
      op->setOperand(0, copy(op->getOperand(0), op));
    if (isLibraryCall(op)) {
      for (OpOperand &operand : op->getOpOperands())
        placeLibraryOperand(operand);
    } else if (isa<DecodeOp>(op)) {
      for (OpOperand &part : op->getOpOperands()) {
        Value source = stripReshapes(part.get());
        part.set(isa<ReadOp, AllGatherOp>(source.getDefiningOp())
                     ? source
                     : copy(source, op));
      }
    } else if (auto scatter = dyn_cast<ScatterAddOp>(op)) {
      // It adds in place, so nothing else may need its input.
      Value input = scatter.getInput();
      if (!input.hasOneUse() ||
          !isa<LibraryOpInterface, ScatterAddOp>(input.getDefiningOp()))
        scatter.getInputMutable().assign(copy(input, op));
    } else if (auto write = dyn_cast<WriteOp>(op)) {
      Value source = stripReshapes(write.getValue());
      if (isComputed(source) && written.insert(source).second)
        roots.insert(source);
      else
        write.getValueMutable().assign(copy(write.getValue(), op));
    }
  }

  static bool isComputed(Value value) {
    return !isView(value.getDefiningOp()) &&
           !isa<ReadOp, ConstantOp, IotaOp>(value.getDefiningOp());
  }

  Value copy(Value value, Operation *before) {
    Value result = Inserter(before).unary<CopyOp>(value);
    roots.insert(result);
    return result;
  }

  /// Lets the library's strides do as many of the operand's views as they can.
  void placeLibraryOperand(OpOperand &operand) {
    SmallVector<Value> chain = {operand.get()};
    while (isView(chain.back().getDefiningOp()))
      chain.push_back(chain.back().getDefiningOp()->getOperand(0));
    if (roots.contains(chain.back()) && getLibraryLayout(operand, chain.back()))
      return;

    // An op gets a dense operand, or else shares one, but no more than it
    // needs.
    size_t depth = 0;
    if (cast<LibraryOpInterface>(operand.getOwner()).sharesOperands())
      for (size_t next = 1;
           next < chain.size() && !chain[next - 1].getDefiningOp<SliceOp>();
           ++next)
        if (getLibraryLayout(operand, chain[next]))
          depth = next;
    if (isComputed(chain[depth])) {
      roots.insert(chain[depth]);
      return;
    }
    Value &shared = copies[chain[depth]];
    if (!shared)
      shared = copy(chain[depth], operand.getOwner());
    Value view = shared;
    Inserter b(operand.getOwner());
    for (Value original : llvm::reverse(ArrayRef(chain).take_front(depth)))
      view = b.applyView(original.getDefiningOp(), view);
    operand.set(view);
  }

  Recipe getRecipe(Value value) {
    if (!roots.contains(value))
      return recipes.lookup(value);
    Recipe recipe;
    recipe.bytesRead[value] = bytesOf(value);
    return recipe;
  }

  void computeRecipe(Operation *op) {
    Value result = op->getResult(0);
    Recipe recipe;
    recipe.ops.insert(op);
    bool moves = isa<ConcatOp, GatherOp, SliceOp, TransposeOp>(op);
    for (Value operand : op->getOperands()) {
      Recipe part = getRecipe(operand);
      recipe.ops.insert_range(part.ops);
      if (moves)
        recipe.paths[op] += part.countPaths();
      else
        recipe.paths.insert_range(part.paths);
      // A slice or a gather reads only some of its input.
      int64_t fraction = std::max<int64_t>(sizeOf(operand) / sizeOf(result), 1);
      for (auto [root, bytes] : part.bytesRead)
        recipe.bytesRead[root] =
            std::max(recipe.bytesRead[root], bytes / fraction);
    }
    recipes[result] = std::move(recipe);
  }

  void cut(Value value) {
    Value smallest = findSmallestForm(value, roots);
    if (!isComputed(smallest) && !smallest.getDefiningOp<SliceOp>())
      return;
    if (auto slice = smallest.getDefiningOp<SliceOp>())
      cut(slice.getInput());
    else
      roots.insert(smallest);
    refreshRecipes(value);
  }

  /// Brings the views and widenings of a new root up to date.
  void refreshRecipes(Value value) {
    Operation *op = value.getDefiningOp();
    if (roots.contains(value) || op->getNumOperands() == 0)
      return;
    refreshRecipes(op->getOperand(0));
    computeRecipe(op);
  }

  /// For values that a broadcast would have computed again for every element.
  void cutIfCostly(Value value) {
    if (getRecipe(value).getCost() >= kCostOfFunction)
      cut(value);
  }

  /// Whether the value is large, and made by cheap ops from far less.
  static bool isOuter(Value value, const Recipe &recipe) {
    return sizeOf(value) >= kManyElements &&
           64 * recipe.getBytes() < sizeOf(value) &&
           recipe.getCost() <= kMostCost &&
           recipe.bytesRead.size() <= kMostReads &&
           llvm::none_of(
               recipe.ops,
               [](Operation *op) { return op->hasTrait<SpecialFunction>(); });
  }

  bool gathersFromLargeValue(Value value) {
    Recipe recipe = getRecipe(value);
    return llvm::any_of(recipe.ops, llvm::IsaPred<GatherOp>) &&
           llvm::any_of(
               llvm::make_first_range(recipe.bytesRead), [&](Value root) {
                 return isComputed(root) && sizeOf(root) >= 64 * sizeOf(value);
               });
  }

  /// Whether the elementwise work that gives `op` its operands, but for
  /// `skipped`, reads `root`.
  bool readsAnyway(Operation *op, Value skipped, Value root) const {
    SetVector<Value> reached(llvm::from_range, op->getOperands());
    for (size_t next = 0; next < std::min<size_t>(reached.size(), kMostCost);
         ++next)
      if (Value value = reached[next];
          value != skipped && !roots.contains(value))
        reached.insert_range(value.getDefiningOp()->getOperands());
    return reached.contains(root);
  }

  /// As for a clamp inside a gated activation, whose gradient needs the
  /// activation's input in any case.
  bool isMaskOfWhatUsersRead(Value value, const Recipe &recipe) const {
    if (!value.getDefiningOp<CompareOp>())
      return false;
    return llvm::all_of(recipe.bytesRead, [&](std::pair<Value, int64_t> read) {
      return 4 * read.second < bytesOf(value) ||
             llvm::all_of(
                 value.getUsers(),
                 [&](Operation *user) {
                   return readsAnyway(user, value, read.first);
                 });
    });
  }

  /// Copies a view whose rows could not be loaded as vectors, such as one tap
  /// of a filter.
  void makeAdjacent(OpOperand &use) {
    Value value = use.get();
    Operation *op = value.getDefiningOp();
    if (roots.contains(value) || (!isView(op) && !isa<ConvertOp>(op)))
      return;
    if (hasGaps(value)) {
      use.set(copy(value, use.getOwner()));
    } else if (isa<ConvertOp, ReshapeOp>(op)) {
      makeAdjacent(op->getOpOperand(0));
      computeRecipe(op);
    }
  }

  void addProfitableRoots(Operation *op) {
    if (isa<BroadcastOp, RandomBitsOp>(op))
      cutIfCostly(op->getOperand(0));
    // Many rows are better off with one vector than with its ingredients.
    if (auto broadcast = dyn_cast<BroadcastOp>(op);
        broadcast && sizeOf(broadcast) >= kManyElements &&
        shapeOf(broadcast.getInput()).back() > 1 &&
        64 * sizeOf(broadcast.getInput()) <= sizeOf(broadcast)) {
      if (getRecipe(broadcast.getInput()).bytesRead.size() > 1)
        cut(broadcast.getInput());
      else
        makeAdjacent(broadcast.getInputMutable());
    }
    // A kernel has room for only so many operands.
    if (isa<ConcatOp>(op) && op->getNumOperands() > kMostReads / 3)
      for (Value piece : op->getOperands())
        if (getRecipe(piece).bytesRead.size() > 1)
          cut(piece);
    computeRecipe(op);
    Value value = op->getResult(0);
    const Recipe &recipe = recipes[value];
    bool isShared = !llvm::all_equal(value.getUsers());
    // Recomputing pays while it reads little more than the stored value would
    // be.
    bool readsMore =
        4 * recipe.getBytes() > 5 * bytesOf(findSmallestForm(value, roots)) &&
        !isMaskOfWhatUsersRead(value, recipe);
    if (recipe.countPaths() > kMostPaths)
      return cut(value);
    // A mask that is made of vectors must not take quadratic memory.
    if (isOuter(value, recipe))
      return;
    if (recipe.getCost() > kMostCost || recipe.bytesRead.size() > kMostReads ||
        (isShared && (readsMore || recipe.getCost() > kMostRepeatedCost)))
      cut(value);
  }

  DenseSet<Value> roots, written;
  DenseMap<Value, Value> copies;
  DenseMap<Value, Recipe> recipes;
};

struct ChooseRootsPass : quipc::impl::ChooseRootsPassBase<ChooseRootsPass> {
  void runOnOperation() override {
    for (DecodeOp op : llvm::to_vector(getOperation().getOps<DecodeOp>()))
      decodeAtEachUse(op, op);
    eraseDeadOps(getOperation());
    DenseSet<Value> roots = RootChooser().run(getOperation());
    for (Operation &op : getOperation().front())
      if (op.getNumResults() == 1 && !isAlwaysRoot(&op) &&
          roots.contains(op.getResult(0)))
        kRoot.set(&op);
  }
};
} // namespace
