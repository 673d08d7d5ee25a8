//===- StepEditor.cpp - Edits a module's states and programs --------------===//

#include "quipc/Transforms/StepEditor.h"
#include "dialects/Quip/QuantOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Support/Conditions.h"
#include "quipc/Support/Location.h"
#include "quipc/Support/Names.h"
#include "quipc/Support/Stages.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

Value Inserter::cloneComputation(Value value, IRMapping &mapping) {
  SmallVector<Value> pending = {value};
  while (!pending.empty()) {
    Value next = pending.back();
    if (mapping.contains(next)) {
      pending.pop_back();
      continue;
    }
    size_t before = pending.size();
    for (Value operand : next.getDefiningOp()->getOperands())
      if (!mapping.contains(operand))
        pending.push_back(operand);
    if (pending.size() == before)
      clone(*next.getDefiningOp(), mapping);
  }
  return mapping.lookup(value);
}

int64_t StepEditor::getMicroBatches(Operation *op) {
  for (; op; op = op->getParentOp())
    if (kMicroBatches.has(op))
      return kMicroBatches.getOr(op, 1);
  return 1;
}

int64_t StepEditor::getRanks() { return kRanks.getOr(module, 1); }

StateOp StepEditor::getStateRead(Value value) {
  auto read = value.getDefiningOp<ReadOp>();
  return read ? getState(read) : StateOp();
}

SmallVector<StateOp> StepEditor::getStates(Role role) {
  return llvm::filter_to_vector(module.getOps<StateOp>(), [&](StateOp state) {
    return state.getRole() == role;
  });
}

StepEditor::FrozenKey StepEditor::identifyFrozen(DecodeOp op) {
  FrozenKey key = {op.getType().getAsOpaquePointer(),
                   op.getCodecAttr().getAsOpaquePointer(),
                   op.getNumbersAttr().getAsOpaquePointer()};
  for (Value part : op.getParts()) {
    StateOp state = getStateRead(stripReshapes(part));
    if (!state || state.getRole() != Role::Frozen)
      return {};
    key.push_back(state.getOperation());
  }
  return key;
}

SmallVector<StateOp> StepEditor::getFp8Weights() {
  DenseSet<StringRef> names;
  for (WeightAttr weight : kFp8Weights.get(module))
    names.insert(weight.getName());
  return llvm::filter_to_vector(getStates(Role::Frozen), [&](StateOp state) {
    return names.contains(state.getDisplayName());
  });
}

StateOp StepEditor::addState(Role role, StringRef label,
                             RankedTensorType type) {
  return createState(symbols, UnknownLoc::get(module.getContext()), role, label,
                     type);
}

StateOp StepEditor::getSingleState(Role role, ArrayRef<int64_t> shape,
                                   Type element) {
  SmallVector<StateOp> states = getStates(role);
  return states.empty() ? addState(role, stringifyRole(role),
                                   RankedTensorType::get(shape, element))
                        : states.front();
}

WriteOp StepEditor::getLossWrite(func::FuncOp function) {
  for (WriteOp write : function.getOps<WriteOp>())
    if (getState(write).getRole() == Role::Loss)
      return write;
  return {};
}

SmallVector<WriteOp> StepEditor::getReportWrites(func::FuncOp function) {
  return llvm::filter_to_vector(function.getOps<WriteOp>(), [&](WriteOp write) {
    return llvm::is_contained({Role::Loss, Role::Metric},
                              getState(write).getRole());
  });
}

SmallVector<func::FuncOp> StepEditor::getLossFunctions() {
  return llvm::filter_to_vector(
      module.getOps<func::FuncOp>(), [&](func::FuncOp function) {
        return kSchedule.has(function) ||
               (kPerMicroBatch.has(function) && getLossWrite(function));
      });
}

func::FuncOp StepEditor::addFunction(StringRef name) {
  OpBuilder builder(module.getContext());
  auto function = func::FuncOp::create(builder.getUnknownLoc(), name,
                                       builder.getFunctionType({}, {}));
  builder.setInsertionPointToEnd(function.addEntryBlock());
  func::ReturnOp::create(builder, function.getLoc());
  symbols.insert(function);
  return function;
}

static void insertFunction(ProgramOp program, size_t position,
                           func::FuncOp function) {
  SmallVector<Attribute> functions(program.getFunctions().getValue());
  functions.insert(functions.begin() + position, SymbolRefAttr::get(function));
  program.setFunctionsAttr(ArrayAttr::get(program.getContext(), functions));
}

func::FuncOp StepEditor::appendFunction(StringRef program, StringRef name) {
  func::FuncOp function = addFunction(name);
  for (ProgramOp candidate : module.getOps<ProgramOp>())
    if (dropVariant(candidate.getName()) == program)
      insertFunction(candidate, candidate.getFunctions().size(), function);
  return function;
}

func::FuncOp StepEditor::prependFunction(func::FuncOp function,
                                         StringRef suffix) {
  return addBeside(function, suffix, /*after=*/false);
}

func::FuncOp StepEditor::followFunction(func::FuncOp function,
                                        StringRef suffix) {
  return addBeside(function, suffix, /*after=*/true);
}

func::FuncOp StepEditor::addBeside(func::FuncOp function, StringRef suffix,
                                   bool after) {
  func::FuncOp added = addFunction((function.getName() + "." + suffix).str());
  kMicroBatches.copy(function, added);
  for (ProgramOp program : module.getOps<ProgramOp>()) {
    ArrayRef<Attribute> functions = program.getFunctions().getValue();
    if (const auto *place = llvm::find(functions, SymbolRefAttr::get(function));
        place != functions.end())
      insertFunction(program, place - functions.begin() + after, added);
  }
  return added;
}

Value StepEditor::readRank(TensorBuilder &builder) {
  Type i64 = builder.builder.getI64Type();
  if (getRanks() == 1)
    return builder.integer({}, i64, 0);
  for (StateOp state : getStates(Role::Internal))
    if (state.getHoldsRank())
      return builder.read(state);
  StateOp state =
      addState(Role::Internal, "rank", RankedTensorType::get({}, i64));
  state.setHoldsRank(true);
  return builder.read(state);
}

Value StepEditor::readMicroBatchIndex(TensorBuilder &builder) {
  Type i64 = builder.builder.getI64Type();
  int64_t count = getMicroBatches(builder.builder.getBlock()->getParentOp());
  if (count == 1)
    return builder.integer({}, i64, 0);
  for (StateOp state : getStates(Role::Internal))
    if (state.getCopies() == count && !state.getSlot())
      return builder.read(state);

  StateOp all = addState(Role::Internal, "micro_batches",
                         RankedTensorType::get({count}, i64));
  StateOp own =
      addState(Role::Internal, "micro_batch", RankedTensorType::get({}, i64));
  own.setCopies(count);
  own.setSlab(all.getSymName());
  Inserter refresh =
      Inserter::atEnd(appendFunction(kRefreshProgram, "number_micro_batches"));
  refresh.write(all, refresh.iota({count}));
  return builder.read(own);
}

Value StepEditor::buildRandomBits(TensorBuilder &builder, Value key,
                                  int64_t stream, ArrayRef<int64_t> shape) {
  // A key per stream is data, so that all layers can share one kernel.
  Value streamKey = builder.create<RandomBitsOp>(key.getType(), key, stream);
  return shape.empty() ? streamKey
                       : builder.create<RandomBitsOp>(typeOf(key).clone(shape),
                                                      streamKey, 0);
}

Value StepEditor::buildRandomKey(TensorBuilder &builder) {
  Value state = builder.read(
      getSingleState(Role::RandomState, {2}, builder.builder.getI64Type()));
  auto getField = [&](int64_t field) {
    return builder.reshape(builder.slice(state, 0, field, 1), {});
  };
  auto hash = [&](Value key) { return buildRandomBits(builder, key, 0, {}); };
  Value stepKey = hash(builder.add(hash(getField(0)), getField(1)));
  return hash(builder.add(stepKey, readMicroBatchIndex(builder)));
}

StringRef quipc::dropVariant(StringRef name) {
  return name.split(kVariantSeparator).first;
}

void quipc::eraseDeadOps(func::FuncOp function) {
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (isOpTriviallyDead(&op) && !checksCondition(op))
      op.erase();
}
