//===- Updates.cpp - Applies an optimizer's rule to its tensors -----------===//
//
// A built-in rule updates whole slabs, also where those hold shards. If only
// the state is sharded, each rank updates its part of a parameter, and gathers
// the others'. A traced rule may look at a whole matrix, so it is applied to
// each of the module's parameters by itself.
//
//===----------------------------------------------------------------------===//

#include "Updates.h"
#include "quipc/Optimizers/TracedRule.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using namespace quipc::updates;

/// Quantized moments have a scale for at most this many elements.
static constexpr int64_t kLargestBlock = 256;

Value Family::round(Inserter &b, Value weights, StateOp copy) const {
  return b.convert(factor ? b.mul(weights, factor.getValueAsDouble()) : weights,
                   copy.getType().getElementType());
}

SmallVector<Piece> Family::listAlignedPieces() const {
  if (!isSharded || StateOp(parameters.front()).getWhole())
    return {{slabs, slots}};
  return llvm::to_vector(llvm::make_second_range(pieces));
}

/// A master weight counts where it still rounds to its parameter. Only the
/// update asks, so weights that were swapped out and back keep their bits.
static Value readWeights(const Step &step, const Places &places) {
  Inserter &b = step.b;
  Value parameters = step.shards.read(places.lookup(Role::Parameter));
  StateOp master = places.lookup(Role::Master);
  if (!master)
    return parameters;
  Value precise = step.shards.read(master);
  Value isCurrent = b.compare(
      Comparison::Eq, b.convert(precise, elementOf(parameters)), parameters);
  return b.select(isCurrent, precise, b.widen(parameters));
}

/// Writes the state, and leaves the weights to the caller.
static Update applyRule(const Step &step, const Family &family, Value weights,
                        Value gradient, const Slots &slots,
                        function_ref<void(Update &)> rule) {
  Inserter &b = step.b;
  Update before = {b,        step.group.described,
                   step.get, weights,
                   gradient, {},
                   {},       b.integer({}, b.builder.getI1Type(), 1)};
  for (auto [slot, state] : slots)
    before.state[slot] = step.shards.read(state);
  if (family.stepCounts)
    before.steps =
        b.convert(b.reshape(b.slice(b.read(family.stepCounts), 0, 0, 1), {}),
                  b.builder.getF64Type());
  if (step.factor)
    before.gradient =
        b.mul(gradient, b.convert(step.factor, elementOf(gradient)));

  Update after = before;
  rule(after);
  for (auto [slot, state] : slots)
    step.shards.write(
        state, b.select(step.applies, after.state[slot], before.state[slot]));
  after.weights = b.select(step.applies, after.weights, before.weights);
  return after;
}

static void writeWeights(const Step &step, const Family &family,
                         const Places &places, Value updated) {
  Inserter &b = step.b;
  StateOp parameter = places.lookup(Role::Parameter);
  if (StateOp master = places.lookup(Role::Master)) {
    step.shards.write(master, updated);
    updated = family.round(b, updated, parameter);
  }
  // After an abort a gather gives any values, which must not be kept.
  if (places.lookup(Role::Gradient).getWhole() && !parameter.getWhole()) {
    Value gathered = step.shards.share(updated);
    updated = b.select(step.applies, gathered, b.read(parameter));
  }
  step.shards.write(parameter, updated);
  if (StateOp copy = places.lookup(Role::WorkingCopy))
    step.shards.write(copy, family.round(b, updated, copy));
}

/// Gives whether the step counts.
static Value update(const Step &step, const Family &family, const Piece &piece,
                    function_ref<void(Update &)> rule) {
  Value weights = readWeights(step, piece.places);
  Update after = applyRule(
      step, family, weights,
      step.shards.read(piece.places.lookup(Role::Gradient)), piece.slots, rule);
  writeWeights(step, family, piece.places, after.weights);
  return after.isCounted;
}

static void updateByBuiltIn(const Step &step, const Family &family) {
  Inserter &b = step.b;
  Value isCounted;
  for (const Piece &piece : family.listAlignedPieces())
    isCounted = update(step, family, piece, step.group.builtIn->update);
  if (!family.stepCounts)
    return;
  Value counts = b.read(family.stepCounts);
  b.write(family.stepCounts,
          b.add(counts,
                b.convert(b.both(step.applies, isCounted), elementOf(counts))));
}

/// The module's own parameters that `parameter` consists of, by name.
static llvm::MapVector<StringRef, Places>
takeApart(const Step &step, StateOp parameter, const Family &family) {
  llvm::MapVector<StringRef, Places> parts;
  for (Role role :
       {Role::Parameter, Role::Gradient, Role::Master, Role::WorkingCopy}) {
    if (!family.slabs.lookup(role))
      continue;
    StateOp whole = family.pieces.find(parameter)->second.places.at(role);
    if (!parameter.getMemberNames()) {
      parts[parameter.getDisplayName()][role] = whole;
      continue;
    }
    Shape shape(whole.getType().getShape());
    int64_t start = whole.getStart();
    for (auto [name, rows] : llvm::zip_equal(
             parameter.getMemberNames()->getAsValueRange<StringAttr>(),
             *parameter.getMemberRows())) {
      shape.front() = rows;
      StateOp part = parts[name][role] = step.editor.addState(
          Role::Internal, (name + "." + stringifyRole(role)).str(),
          whole.getType().clone(shape));
      part.setSlabAttr(whole.getSlabAttr());
      part.setStart(start);
      start += part.getType().getNumElements();
    }
  }
  return parts;
}

/// A sharded parameter's state is sharded too, unless it is far smaller.
static Slots addSlots(const Step &step, TracedRule &rule, StringRef name,
                      const Family &family, int64_t elements) {
  Slots slots;
  for (StateOp port : rule.getSlots()) {
    StateOp state = slots[port.getDisplayName()] =
        step.editor.addState(Role::OptimizerState, name, port.getType());
    state.setSlot(port.getDisplayName());
    if (family.isSharded &&
        port.getType().getNumElements() >=
            std::max(elements / kLargestBlock, step.editor.getRanks()))
      shard(state, step.editor.getRanks());
  }
  return slots;
}

static std::optional<TracedRule> findRule(const Step &step, StateOp parameter,
                                          StringRef name) {
  std::optional<TracedRule> rule =
      TracedRule::find(step.group.described, name, step.editor.symbols);
  if (!rule)
    parameter.emitError() << "no rule updates " << name;
  return rule;
}

/// Its members have no shards of their own, so they are slices of the whole.
static LogicalResult updateShardedBundle(const Step &step, const Family &family,
                                         StateOp bundle) {
  const Places &places = family.pieces.find(bundle)->second.places;
  Value weights = readWeights(step, places),
        gradient = step.shards.read(places.lookup(Role::Gradient));
  SmallVector<Value> updated;
  int64_t start = 0;
  for (auto [name, rows] :
       llvm::zip_equal(bundle.getMemberNames()->getAsValueRange<StringAttr>(),
                       *bundle.getMemberRows())) {
    std::optional<TracedRule> rule = findRule(step, bundle, name);
    if (!rule)
      return failure();
    Value own = step.b.slice(weights, 0, start, rows);
    updated.push_back(
        applyRule(step, family, own, step.b.slice(gradient, 0, start, rows),
                  addSlots(step, *rule, name, family, sizeOf(own)),
                  [&](Update &update) { rule->apply(update); })
            .weights);
    start += rows;
  }
  writeWeights(step, family, places, step.b.concat(updated, 0));
  return success();
}

static LogicalResult updateEachParameter(const Step &step,
                                         const Family &family) {
  for (StateOp parameter : family.parameters) {
    if (family.isSharded && parameter.getMemberNames()) {
      if (failed(updateShardedBundle(step, family, parameter)))
        return failure();
      continue;
    }
    for (auto &[name, places] : takeApart(step, parameter, family)) {
      std::optional<TracedRule> rule = findRule(step, parameter, name);
      if (!rule)
        return failure();
      update(step, family,
             {places, addSlots(step, *rule, name, family,
                               parameter.getWholeType().getNumElements())},
             [&](Update &update) { rule->apply(update); });
    }
  }
  return success();
}

LogicalResult updates::updateFamily(const Step &step, const Family &family) {
  if (!step.group.builtIn)
    return updateEachParameter(step, family);
  updateByBuiltIn(step, family);
  return success();
}
