//===- MergeProducts.cpp - One product for layers that share an input -----===//
//
// Query, key and value, or the adapters beside them, become one wider layer,
// and so do both of their backward products. Their weights are laid side by
// side for good, so nothing is copied.
//
//===----------------------------------------------------------------------===//

#include "quipc/Analysis/CostModel.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Support/Names.h"
#include "quipc/Transforms/StepEditor.h"
#include "llvm/ADT/StringExtras.h"

namespace quipc {
#define GEN_PASS_DEF_MERGEPRODUCTSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// In nanoseconds. A longer product fills the device by itself, and merging it
/// would only keep its result alive for its neighbours' sake.
static constexpr double kLongestMerged = 40000;
/// Slices of a merged result stay aligned for the libraries.
static constexpr int64_t kWidthMultiple = 8;

static bool isDropoutScale(Value value) {
  auto select = stripReshapes(value).getDefiningOp<SelectOp>();
  auto compare =
      select ? select.getCondition().getDefiningOp<CompareOp>() : CompareOp();
  return compare && compare.getLhs().getDefiningOp<RandomBitsOp>();
}

/// Layers with a dropout each cannot be merged, but lie side by side all the
/// same: the state must stay where it is when the model leaves eval mode.
static Value findSharedInput(Value value) {
  while (true) {
    Operation *op = value.getDefiningOp();
    if (!isa<ReshapeOp, ConvertOp>(op) &&
        !(isa<MulOp>(op) && isDropoutScale(op->getOperand(1))))
      return value;
    value = op->getOperand(0);
  }
}

namespace {
/// `input` times a trainable weight's transpose, plus a trainable bias or none.
struct Layer {
  MatmulOp product;
  StateOp weight, bias;
};

struct Bundle {
  SmallVector<Layer> layers;
  StateOp weight, bias;
};

class Merger {
public:
  explicit Merger(ModuleOp module) : editor(module) {}

  void run(func::FuncOp train, OptimizerAttr optimizer) {
    for (GroupAttr group : optimizer.getGroups())
      for (FlatSymbolRefAttr name : group.getParameters())
        groupOf[name.getAttr()] = group;
    SmallVector<Bundle> bundles = findBundles(train);
    for (Bundle &bundle : bundles) {
      bundle.weight = join(bundle.layers, &Layer::weight);
      if (bundle.layers.front().bias)
        bundle.bias = join(bundle.layers, &Layer::bias);
    }
    for (func::FuncOp function : editor.getLossFunctions())
      rewrite(function, bundles);

    // A bundle takes its first member's name, and so its place in the
    // optimizer.
    for (auto [member, place] : places) {
      StringAttr name = member.getSymNameAttr();
      editor.symbols.erase(member);
      if (place.start == 0)
        renamed[place.bundle.getSymNameAttr()] = name;
    }
    editor.module.walk([&](ReadOp read) {
      if (StringAttr name = renamed.lookup(read.getStateAttr().getAttr()))
        read.setState(name);
    });
    for (auto [name, wanted] : renamed)
      editor.symbols.lookup<StateOp>(name).setSymNameAttr(wanted);
  }

private:
  struct Place {
    StateOp bundle;
    int64_t start;
  };

  StateOp getParameter(Value value) {
    if (auto convert = value.getDefiningOp<ConvertOp>())
      value = convert.getInput();
    StateOp state = editor.getStateRead(value);
    bool isMovable =
        state && state.getRole() == Role::Parameter && !state.getOutside();
    return isMovable ? state : StateOp();
  }

  std::optional<Layer> matchLayer(MatmulOp product) {
    auto transpose = product.getRhs().getDefiningOp<TransposeOp>();
    Layer layer = {product,
                   transpose && rankOf(product) == 2
                       ? getParameter(transpose.getInput())
                       : StateOp(),
                   {}};
    if (auto broadcast = product.getAddend()
                             ? product.getAddend().getDefiningOp<BroadcastOp>()
                             : BroadcastOp();
        broadcast && shapeOf(broadcast.getInput()).front() == 1)
      layer.bias = getParameter(stripReshapes(broadcast.getInput()));
    if (!layer.weight || (product.getAddend() &&
                          (!layer.bias || layer.bias.getType().getShape() !=
                                              shapeOf(product).take_back())))
      return std::nullopt;
    return layer;
  }

  /// A bundle's members must all get gradients, or one that does not would go
  /// unnoticed.
  DenseSet<Operation *> findTrainedOps(func::FuncOp train) {
    DenseSet<Operation *> trained = {editor.getLossWrite(train)};
    for (Operation &op : llvm::reverse(train.front())) {
      if (!trained.contains(&op) || isa<StopGradientOp>(op))
        continue;
      auto custom = dyn_cast<CustomGradientOp>(op);
      for (Value operand : custom ? custom.getInputs() : op.getOperands())
        if (isFloat(operand))
          trained.insert(operand.getDefiningOp());
    }
    return trained;
  }

  SmallVector<Bundle> findBundles(func::FuncOp train) {
    // A weight that is used again, here or as a replica, stays by itself.
    llvm::StringMap<int64_t> uses;
    for (Operation &op : train.front())
      if (!isView(&op) && !isa<ConvertOp>(op))
        for (Value operand : op.getOperands())
          if (StateOp parameter = getParameter(stripViews(operand)))
            ++uses[parameter.getDisplayName()];
    auto describe = [&](StateOp state) {
      return std::pair(state ? groupOf.lookup(state.getSymNameAttr())
                             : Attribute(),
                       state ? state.getType().getElementType() : Type());
    };

    DenseSet<Operation *> trained = findTrainedOps(train);
    using Kind = std::pair<Attribute, Type>;
    llvm::MapVector<std::tuple<Value, Type, Attribute, Kind, Kind>,
                    SmallVector<Layer>>
        alike;
    CostModel costs(train);
    for (MatmulOp product : train.getOps<MatmulOp>()) {
      std::optional<Layer> layer = matchLayer(product);
      if (layer && trained.contains(product) &&
          costs.compute(product.getArithmetic()) <= kLongestMerged &&
          shapeOf(product).back() % kWidthMultiple == 0 &&
          uses[layer->weight.getDisplayName()] == 1 &&
          (!layer->bias || uses[layer->bias.getDisplayName()] == 1))
        alike[{findSharedInput(product.getLhs()), product.getLhs().getType(),
               layer->weight.getDeviceAttr(), describe(layer->weight),
               describe(layer->bias)}]
            .push_back(*layer);
    }
    SmallVector<Bundle> bundles;
    for (SmallVector<Layer> &layers : llvm::make_second_range(alike))
      if (layers.size() > 1)
        bundles.push_back({std::move(layers), {}, {}});
    return bundles;
  }

  StateOp join(ArrayRef<Layer> layers, StateOp Layer::*field) {
    SmallVector<StateOp> members =
        llvm::map_to_vector(layers, std::mem_fn(field));
    SmallVector<StringRef> names;
    SmallVector<int64_t> rows;
    for (StateOp member : members) {
      names.push_back(member.getDisplayName());
      rows.push_back(member.getType().getDimSize(0));
    }
    StateOp first = members.front();
    Shape shape(first.getType().getShape());
    shape.front() = llvm::sum_of(rows);
    std::string label = llvm::join(names, " + ");
    StateOp bundle =
        editor.addState(Role::Parameter, label, first.getType().clone(shape));
    Builder builder(bundle);
    bundle->moveBefore(first);
    bundle.setLabel(label);
    bundle.setDeviceAttr(first.getDeviceAttr());
    bundle.setMemberNamesAttr(builder.getStrArrayAttr(names));
    bundle.setMemberRows(rows);
    int64_t start = 0;
    for (auto [member, count] : llvm::zip_equal(members, rows))
      places[member] = {bundle, std::exchange(start, start + count)};
    return bundle;
  }

  void rewrite(func::FuncOp function, ArrayRef<Bundle> bundles) {
    DenseMap<StateOp, Layer> layers;
    for (MatmulOp product : function.getOps<MatmulOp>())
      if (std::optional<Layer> layer = matchLayer(product))
        layers.try_emplace(layer->weight, *layer);
    for (const Bundle &bundle : bundles) {
      SmallVector<MatmulOp> products;
      for (const Layer &wanted : bundle.layers)
        if (Layer own = layers.lookup(wanted.weight);
            own.product && own.bias == wanted.bias &&
            (products.empty() ||
             own.product.getLhs() == products.front().getLhs()))
          products.push_back(own.product);
      if (products.size() == bundle.layers.size())
        merge(products, bundle);
    }

    // Any other use gets its slice, of the 16-bit copy if it wants that.
    eraseDeadOps(function);
    for (ReadOp read : function.getOps<ReadOp>()) {
      auto *place = places.find(editor.getState(read));
      if (place == places.end())
        continue;
      Inserter b(read);
      auto replace = [&](Value member) {
        Value whole =
            b.convert(b.read(place->second.bundle), elementOf(member));
        member.replaceAllUsesWith(
            b.slice(whole, 0, place->second.start, shapeOf(read).front()));
      };
      for (Operation *user : read->getUsers())
        if (isa<ConvertOp>(user))
          replace(user->getResult(0));
      replace(read);
    }
    eraseDeadOps(function);
  }

  static void merge(ArrayRef<MatmulOp> products, const Bundle &bundle) {
    MatmulOp first =
        *llvm::min_element(products, [](MatmulOp lhs, MatmulOp rhs) {
          return lhs->isBeforeInBlock(rhs);
        });
    Inserter b(first);
    auto read = [&](StateOp state) {
      return state ? b.convert(b.read(state), elementOf(first)) : Value();
    };
    Value weight = b.transposeMatrix(read(bundle.weight));
    Value merged = b.matmul(first.getLhs(), weight, read(bundle.bias));
    int64_t start = 0;
    for (MatmulOp product : products) {
      int64_t width = shapeOf(product).back();
      product.replaceAllUsesWith(
          b.slice(merged, 1, std::exchange(start, start + width), width));
    }
  }

  StepEditor editor;
  DenseMap<StringAttr, Attribute> groupOf;
  llvm::MapVector<StateOp, Place> places;
  DenseMap<StringAttr, StringAttr> renamed;
};

struct MergeProductsPass
    : quipc::impl::MergeProductsPassBase<MergeProductsPass> {
  void runOnOperation() override {
    auto train = getOperation().lookupSymbol<func::FuncOp>(kTrainFunction);
    OptimizerAttr optimizer = kOptimizer.get(getOperation());
    if (!train || !optimizer) {
      getOperation().emitError()
          << "merging needs @train and " << kOptimizer.name;
      return signalPassFailure();
    }
    Merger(getOperation()).run(train, optimizer);
  }
};
} // namespace
