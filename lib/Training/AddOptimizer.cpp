//===- AddOptimizer.cpp - The update, inside the step ---------------------===//
//
// Parameters that are updated alike lie side by side in one slab, and so do
// their gradients and state. The update of any number of tensors is then a
// single elementwise kernel, which also writes the 16-bit weights of the next
// step.
//
//===----------------------------------------------------------------------===//

#include "Decision.h"
#include "LossScale.h"
#include "Updates.h"
#include "dialects/Exec/ExecOps.h"
#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/GroupedOps.h"
#include "quipc/Optimizers/TracedRule.h"
#include "quipc/Passes.h"
#include "quipc/Sharding/Shards.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"
#include "quipc/Transforms/StepEditor.h"

namespace quipc {
#define GEN_PASS_DEF_ADDOPTIMIZERPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;
using namespace quipc::updates;

/// In elements: enough to align 16-bit tensors. The gaps stay zero.
static constexpr int64_t kSlabAlignment = qexec::kBufferAlignment / 2;
/// A budget moves whole slabs to the host, so a large model has many.
static constexpr int64_t kSlabElements = 1 << 29;
static constexpr int64_t kNoGroup = -1;
/// The part of a refresh that an edit of the parameters alone needs.
static constexpr StringLiteral kRoundingProgram = "round_parameters";
static constexpr StringLiteral kStepCount = "step_count";

/// Adapters for all experts take gigabytes, and yet little time to round beside
/// their layers. So they get no lasting 16-bit copy.
static bool adaptsExperts(Value weights) {
  constexpr int64_t kLargestRank = 64;
  return llvm::any_of(weights.getUsers(), [&](Operation *user) {
    auto product = dyn_cast<GroupedMatmulOp>(user);
    if (!product)
      return isa<ReshapeOp, TransposeOp, ConcatOp>(user) &&
             adaptsExperts(user->getResult(0));
    return !product.isCounted() &&
           *llvm::min_element(shapeOf(weights).take_back(2)) <= kLargestRank;
  });
}

/// A count for each of the module's parameters.
static RankedTensorType getCounterType(StateOp parameter, Type element) {
  auto rows = parameter.getMemberRowsAttr();
  return RankedTensorType::get(rows ? Shape{rows.size()} : Shape(), element);
}

namespace {
/// How a 16-bit copy is made: its element type, or null for no copy, and the
/// factor that the weight is multiplied by first, or null.
using Rounding = std::pair<Type, FloatAttr>;

struct FamilyKey {
  int64_t group;
  Type element;
  Rounding rounding;
  /// Whether another device has these too, and counts them in the norm.
  bool areReplicas;
  bool isSharded;
  /// Among the families that differ in nothing else.
  int64_t number;
};

class OptimizerBuilder {
public:
  OptimizerBuilder(ModuleOp module, ArrayRef<Group> groups, bool keepsCopies)
      : editor(module), types(module.getContext()), groups(groups),
        keepsCopies(keepsCopies) {}

  LogicalResult build(double clipGradNorm, bool skipNonfinite) {
    for (StateOp gradient : editor.getStates(Role::Gradient))
      members[{gradient.getDisplayName(), Role::Gradient}] = gradient;
    SmallVector<StateOp> outside = freezeOutsideParameters();
    for (auto &[key, family] : findFamilies())
      layOut(std::make_from_tuple<FamilyKey>(key), family);
    useWorkingCopies();
    buildRefresh();

    SmallVector<StateOp> gradients = outside, counted, countedShards;
    for (auto &[key, family] : families) {
      gradients.push_back(family.slabs[Role::Gradient]);
      if (!std::make_from_tuple<FamilyKey>(key).areReplicas)
        (family.isSharded ? countedShards : counted)
            .push_back(gradients.back());
    }
    unscaleReportedGradients(editor, gradients);

    Decision decision =
        decideStep(editor, counted, countedShards, skipNonfinite);
    Inserter b = Inserter::atEnd(decision.update);
    ShardBuilder shards(b, editor);
    Value table = b.read(declareHyperparameters(clipGradNorm)),
          factor = decision.unscaling;
    if (factor)
      for (StateOp gradient : outside)
        scaleGradients(b, gradient, factor);
    if (clipGradNorm > 0) {
      Value limit = getHyperparameter(b, table, 0, kMaxGradNorm);
      Value clipping =
          b.binary<MinOp>(b.div(limit, b.add(decision.norm, 1e-6)), 1.0);
      factor = factor ? b.mul(factor, clipping) : clipping;
    }
    for (auto &[key, family] : families) {
      int64_t group = std::get<0>(key);
      auto get = [&](StringRef name) {
        return getHyperparameter(b, table, group, name);
      };
      if (group == kNoGroup) {
        if (factor) // For another optimizer to use.
          scaleGradients(b, family.slabs[Role::Gradient], factor);
        continue;
      }
      if (failed(updateFamily(
              {editor, b, shards, groups[group], get, decision.applies, factor},
              family)))
        return failure();
    }
    commitBuffers(b, decision.applies);
    if (getSharding(editor.module) != Sharding::None)
      roundBeforeGathering(decision.update, editor, /*scalarsAgree=*/true);
    TracedRule::eraseAll(editor.module, editor.symbols);
    return success();
  }

private:
  using Families = llvm::MapVector<
      std::tuple<int64_t, Type, Rounding, unsigned, unsigned, int64_t>, Family>;

  /// Returns their gradients.
  SmallVector<StateOp> freezeOutsideParameters() {
    SmallVector<StateOp> gradients;
    for (StateOp parameter : editor.getStates(Role::Parameter)) {
      if (!parameter.removeOutsideAttr())
        continue;
      parameter.removeReplicaOfAttr();
      parameter.setRole(Role::Frozen);
      if (StateOp gradient =
              members.lookup({parameter.getDisplayName(), Role::Gradient}))
        gradients.push_back(gradient);
    }
    return gradients;
  }

  /// The parameter is null if `convert` rounds none.
  std::pair<StateOp, Rounding> matchRounding(ConvertOp convert) {
    Value input = convert.getInput();
    FloatAttr factor;
    if (auto product = input.getDefiningOp<MulOp>()) {
      if (std::optional<double> number = matchNumber(product.getRhs())) {
        factor = types.getF64FloatAttr(*number);
        input = product.getLhs();
      }
    }
    StateOp state = editor.getStateRead(input);
    if (!state || state.getRole() != Role::Parameter ||
        !isHalf(elementOf(convert)) || !elementOf(input).isF32())
      return {};
    return {state, {elementOf(convert), factor}};
  }

  Families &findFamilies() {
    llvm::StringMap<int64_t> groupOf;
    for (auto [number, group] : llvm::enumerate(groups))
      for (FlatSymbolRefAttr name : group.described.getParameters())
        groupOf[name.getValue()] = static_cast<int64_t>(number);

    // Only the training function counts, so that adding others leaves the
    // layout alone.
    for (ConvertOp convert : editor.symbols.lookup<func::FuncOp>(kTrainFunction)
                                 .getOps<ConvertOp>())
      if (auto [state, rounding] = matchRounding(convert);
          state && keepsCopies && !adaptsExperts(convert) &&
          !llvm::all_of(convert->getUsers(), llvm::IsaPred<Fp8OperandOp>))
        roundings.try_emplace(state, rounding);

    DenseMap<Families::key_type, int64_t> elementsOfKind;
    for (StateOp parameter : editor.getStates(Role::Parameter)) {
      auto original = parameter.getReplicaOfAttr();
      int64_t group = groupOf
                          .try_emplace(original ? original.getValue()
                                                : parameter.getSymName(),
                                       kNoGroup)
                          .first->second;
      StateOp gradient =
          members.lookup({parameter.getDisplayName(), Role::Gradient});
      Families::key_type key = {group,
                                parameter.getType().getElementType(),
                                roundings.lookup(parameter),
                                original != nullptr,
                                gradient && gradient.getWhole(),
                                0};
      int64_t &elements = elementsOfKind[key];
      std::get<5>(key) = elements / kSlabElements;
      elements += parameter.getType().getNumElements();
      families[key].parameters.push_back(parameter);
    }
    return families;
  }

  void layOut(FamilyKey key, Family &family) {
    Type wide = isHalf(key.element) ? types.getF32Type() : key.element;
    family.isSharded = key.isSharded;
    addSlab(family, Role::Parameter, key.element);
    addSlab(family, Role::Gradient, wide);
    family.factor = key.rounding.second;
    if (key.rounding.first)
      addSlab(family, Role::WorkingCopy, key.rounding.first);
    if (key.group == kNoGroup)
      return;
    if (isHalf(key.element))
      addSlab(family, Role::Master, wide);
    auto [described, builtIn] = groups[key.group];
    if (!builtIn)
      return;
    for (StringRef slot : builtIn->getSlots(described))
      family.slots[slot] = addStateSlab(family, slot, wide);
    if (!family.slots.empty())
      family.stepCounts = addStateSlab(family, kStepCount, types.getF32Type());
  }

  StateOp createSlab(const Family &family, StringRef name,
                     function_ref<StateOp(StateOp parameter)> getMember) {
    StateOp slab = editor.addState(
        Role::Internal, (name + "_slab" + Twine(slabCounts[name]++)).str(),
        RankedTensorType::get({1}, types.getF32Type()));
    int64_t size = 0;
    for (StateOp parameter : family.parameters) {
      StateOp member = getMember(parameter);
      member.setSlab(slab.getSymName());
      member.setStart(size);
      size += llvm::alignTo(member.getType().getNumElements(),
                            member.getScalars() ? 1 : kSlabAlignment);
      slab.setType(member.getType().clone({size}));
    }
    return slab;
  }

  /// Whole or sharded, as `model` is.
  StateOp addStateLike(StateOp model, Role role, Type element) {
    StateOp state = editor.addState(role, model.getDisplayName(),
                                    model.getType().clone(element));
    if (std::optional<RankedTensorType> whole = model.getWhole())
      state.setWhole(whole->clone(element));
    return state;
  }

  StateOp getGradient(StateOp parameter) const {
    return members.at({parameter.getDisplayName(), Role::Gradient});
  }

  void addSlab(Family &family, Role role, Type element) {
    family.slabs[role] =
        createSlab(family, stringifyRole(role), [&](StateOp parameter) {
          StateOp &member = members[{parameter.getDisplayName(), role}];
          if (role == Role::Parameter)
            member = parameter;
          if (!member)
            member = addStateLike(role == Role::Master ? getGradient(parameter)
                                                       : parameter,
                                  role, element);
          return family.pieces[parameter].places[role] = member;
        });
  }

  StateOp addStateSlab(Family &family, StringRef slot, Type element) {
    return createSlab(family, slot, [&](StateOp parameter) {
      bool counts = slot == kStepCount;
      StateOp member = counts
                           ? editor.addState(Role::OptimizerState,
                                             parameter.getDisplayName(),
                                             getCounterType(parameter, element))
                           : addStateLike(getGradient(parameter),
                                          Role::OptimizerState, element);
      member.setSlot(slot);
      member.setScalars(counts);
      if (!counts)
        family.pieces[parameter].slots[slot] = member;
      return member;
    });
  }

  void useWorkingCopies() {
    for (func::FuncOp function : editor.getLossFunctions()) {
      for (ConvertOp convert : function.getOps<ConvertOp>()) {
        if (auto [state, rounding] = matchRounding(convert);
            state && rounding == roundings.lookup(state))
          convert.replaceAllUsesWith(Inserter(convert).read(
              members.at({state.getDisplayName(), Role::WorkingCopy})));
      }
    }
  }

  /// Follows the parameters after the user has written to them.
  void buildRefresh() {
    func::FuncOp rounding =
        editor.appendFunction(kRefreshProgram, kRoundingProgram);
    Inserter b = Inserter::atEnd(rounding);
    for (auto &[key, family] : families)
      if (StateOp copy = family.slabs[Role::WorkingCopy])
        b.write(copy,
                family.round(b, b.read(family.slabs[Role::Parameter]), copy));
    auto builder = OpBuilder::atBlockEnd(editor.module.getBody());
    ProgramOp::create(builder, b.location, kRoundingProgram,
                      builder.getArrayAttr(SymbolRefAttr::get(rounding)));

    Inserter start = Inserter::atEnd(
        editor.appendFunction(kRefreshProgram, "widen_parameters"));
    ShardBuilder shards(start, editor);
    for (auto &[key, family] : families) {
      for (const Piece &piece : family.listAlignedPieces()) {
        if (StateOp master = piece.places.lookup(Role::Master)) {
          Value precise = shards.read(master);
          Value isUnset = start.compare(Comparison::Eq, precise, 0.0);
          Value widened =
              start.widen(start.read(piece.places.lookup(Role::Parameter)));
          shards.write(master, start.select(isUnset, widened, precise));
        }
      }
    }
  }

  static void scaleGradients(Inserter &b, StateOp slab, Value factor) {
    Value gradients = b.read(slab);
    Value scaled = b.mul(gradients, b.convert(factor, elementOf(gradients)));
    // The gaps must survive a factor that is NaN.
    b.write(slab, b.select(b.compare(Comparison::Eq, gradients, 0.0), gradients,
                           scaled));
  }

  static llvm::MapVector<StringRef, double> listNumbers(Group group) {
    llvm::MapVector<StringRef, double> numbers;
    if (group.builtIn) {
      for (const Optimizer::Hyperparameter &own :
           group.builtIn->hyperparameters)
        numbers[own.name] = group.described.getNumber(own.name);
    } else if (auto given = group.described.getOptions().getAs<DictionaryAttr>(
                   kNumbersOption)) {
      for (NamedAttribute own : given)
        numbers[own.getName()] =
            cast<FloatAttr>(own.getValue()).getValueAsDouble();
    }
    return numbers;
  }

  StateOp declareHyperparameters(double clipGradNorm) {
    for (Group group : groups)
      for (auto [name, value] : listNumbers(group))
        if (!llvm::is_contained(columns, name))
          columns.push_back(name);
    // A table needs a column, even where no rule reads one.
    if (columns.empty())
      columns.push_back("lr");
    if (clipGradNorm > 0)
      columns.push_back(kMaxGradNorm);
    int64_t rows = std::max<int64_t>(std::ssize(groups), 1);
    SmallVector<double> initial(rows * columns.size());
    for (auto [row, group] : llvm::enumerate(groups))
      for (auto [column, name] : llvm::enumerate(columns))
        initial[row * columns.size() + column] =
            listNumbers(group).lookup(name);
    if (clipGradNorm > 0)
      initial[columns.size() - 1] = clipGradNorm;
    StateOp table = editor.getSingleState(
        Role::Hyperparameters, {rows, std::ssize(columns)}, types.getF64Type());
    table.setColumnsAttr(types.getStrArrayAttr(columns));
    table.setInitial(initial);
    return table;
  }

  Value getHyperparameter(Inserter &b, Value table, int64_t group,
                          StringRef name) const {
    const StringRef *column = llvm::find(columns, name);
    assert(column != columns.end() && "the rule does not list this number");
    return b.reshape(
        b.slice(b.slice(table, 0, group, 1), 1, column - columns.begin(), 1),
        {});
  }

  void commitBuffers(Inserter &b, Value applies) {
    for (StateOp copy : editor.getStates(Role::Internal)) {
      auto name = copy.getCommitsToAttr();
      if (!name)
        continue;
      auto buffer = editor.symbols.lookup<StateOp>(name.getAttr());
      Value staged = b.read(copy);
      b.write(buffer, b.select(applies, staged, b.read(buffer)));
    }
  }

  StepEditor editor;
  Builder types;
  ArrayRef<Group> groups;
  bool keepsCopies;
  /// The names of the hyperparameters.
  SmallVector<StringRef> columns;
  Families families;
  DenseMap<StateOp, Rounding> roundings;
  DenseMap<std::pair<StringRef, Role>, StateOp> members;
  llvm::StringMap<unsigned> slabCounts;
};

struct AddOptimizerPass : quipc::impl::AddOptimizerPassBase<AddOptimizerPass> {
  using Base::Base;

  static bool isKnown(StringRef kind) {
    return kind == kTracedKind || findOptimizer(kind);
  }

  static FailureOr<SmallVector<Group>> findGroups(OptimizerAttr optimizer) {
    if (!optimizer || !isKnown(optimizer.getKind()))
      return failure();
    SmallVector<Group> groups;
    for (GroupAttr group : optimizer.getGroups()) {
      auto own = group.getOptions().getAs<StringAttr>(kKindOption);
      StringRef kind = own ? own.getValue() : optimizer.getKind();
      if (!isKnown(kind))
        return failure();
      groups.push_back({group, findOptimizer(kind)});
    }
    return groups;
  }

  void runOnOperation() override {
    FailureOr<SmallVector<Group>> groups =
        findGroups(kOptimizer.get(getOperation()));
    if (failed(groups)) {
      getOperation().emitError()
          << "the module has no known " << kOptimizer.name;
      return signalPassFailure();
    }
    if (failed(OptimizerBuilder(getOperation(), *groups, keepsCopies)
                   .build(clipGradNorm, skipNonfinite)))
      return signalPassFailure();
    kOptimizer.remove(getOperation());
  }
};
} // namespace
