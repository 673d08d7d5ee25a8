//===- KernelLibrary.cpp - Fusions as scalar kernels ----------------------===//

#include "KernelLibrary.h"
#include "ScalarOps.h"
#include "dialects/Exec/QuantOps.h"
#include "dialects/Quip/QuantOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "quipc/Analysis/Indexing.h"

#include <map>
#include <set>

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// For ops that have a kernel to themselves.
template <typename OpT>
static OpT getSoleOp(FusionOp fusion) {
  return fusion.getBody()->getTerminator()->getOperand(0).getDefiningOp<OpT>();
}

std::optional<unsigned> quipc::getScatterTarget(FusionOp fusion) {
  ScatterAddOp scatter = getSoleOp<ScatterAddOp>(fusion);
  auto target =
      scatter ? dyn_cast<BlockArgument>(scatter.getInput()) : BlockArgument();
  return target ? std::optional(target.getArgNumber()) : std::nullopt;
}

static std::string nameKernel(FusionOp fusion, size_t number) {
  bool byRow = false, byColumn = false;
  for (ReduceOp reduce : fusion.getBody()->getOps<ReduceOp>())
    (ReductionDomain(reduce).reducesRows ? byRow : byColumn) = true;
  StringRef kind = getSoleOp<ScatterAddOp>(fusion) ? "scatter"
                   : getSoleOp<DecodeOp>(fusion)   ? "decode"
                   : !fusion.getBody()->getOps<HadamardOp>().empty()
                       ? "hadamard"
                   : byRow ? (byColumn ? "row_column" : "row")
                           : (byColumn ? "column" : "pointwise");
  return llvm::formatv("{0}{1}_{2}x{3}", kind, number, fusion.getRows(),
                       fusion.getColumns());
}

static bool needsWideIndices(FusionOp fusion) {
  // Half of the unsigned range stays free, for positions just beyond a tensor.
  auto isLarge = [](Value value) {
    return sizeOf(value) > std::numeric_limits<int32_t>::max();
  };
  return llvm::any_of(*fusion.getBody(), [&](Operation &op) {
    return llvm::any_of(op.getOperands(), isLarge);
  });
}

static MemRefType getMemrefType(Value tensor) {
  return MemRefType::get({sizeOf(tensor)},
                         ScalarBuilder::getScalarType(elementOf(tensor)));
}

namespace {
/// Computes a fusion's results an element at a time, from the loads up.
class KernelBuilder {
public:
  KernelBuilder(FusionOp fusion, StringRef name)
      : fusion(fusion), b(fusion.getLoc(), fusion.getContext()) {
    kernel.op =
        qexec::KernelOp::create(b, name, fusion.getRows(), fusion.getColumns(),
                                fusion.getChunk(), needsWideIndices(fusion));
    Block &body = kernel.op.getBodyRegion().emplaceBlock();
    b.setInsertionPointToStart(&body);
    row = addVariable(body.addArgument(b.getIndexType(), b.getLoc()),
                      fusion.getRows());
    column = addVariable(body.addArgument(b.getIndexType(), b.getLoc()),
                         fusion.getColumns());
    band = addVariable(body.addArgument(b.getIndexType(), b.getLoc()),
                       fusion.getRows() / fusion.getChunk());
    for (Value tensor :
         llvm::concat<Value>(fusion.getInputs(), fusion.getResults()))
      body.addArgument(getMemrefType(tensor), b.getLoc());
    positionsRead.resize(fusion.getNumOperands());
  }

  std::optional<Kernel> build(bool deterministic) {
    ValueRange outputs =
        kernel.op.getMemrefs().drop_front(fusion.getNumOperands());
    if (ScatterAddOp scatter = getSoleOp<ScatterAddOp>(fusion))
      buildScatter(scatter, outputs[0], deterministic);
    else if (auto decode = getSoleOp<DecodeOp>(fusion))
      buildDecode(decode);
    else
      buildStores(outputs);
    if (hasFailed) {
      kernel.op.erase();
      return std::nullopt;
    }

    for (unsigned operand : llvm::seq(positionsRead.size())) {
      unsigned argument = qexec::KernelOp::kNumPositions + kernel.inputs.size();
      if (positionsRead[operand].empty())
        kernel.op.getBody()->eraseArgument(argument);
      else
        kernel.inputs.push_back(operand);
    }
    return std::move(kernel);
  }

private:
  IndexExpr addVariable(Value value, int64_t extent) {
    variables.push_back(value);
    return IndexExpr::variable(variables.size() - 1, extent);
  }

  IndexExpr getPosition(Level level) const {
    FusionOp op = fusion;
    return level == Level::Row
               ? row
               : (level == Level::Column ? band : row) * op.getColumns() +
                     column;
  }

  /// The map and operands with which an op says `position`.
  std::pair<AffineMap, SmallVector<Value>> toMap(const IndexExpr &position) {
    SmallVector<Value> operands;
    SmallVector<unsigned> dims;
    for (auto [number, variable] : llvm::enumerate(variables)) {
      dims.push_back(operands.size());
      if (position.uses(number))
        operands.push_back(variable);
    }
    AffineExpr expression = position.toAffine(
        b.getContext(), [&](unsigned number) { return dims[number]; });
    return {AffineMap::get(operands.size(), 0, expression), operands};
  }

  void buildStores(ValueRange outputs) {
    SmallVector<Value> scalars;
    for (auto [number, result] :
         llvm::enumerate(fusion.getBody()->getTerminator()->getOperands()))
      scalars.push_back(get(
          result,
          delinearize(getPosition(fusion.getLevel(number)), shapeOf(result)),
          {}));
    if (hasFailed)
      return;
    for (auto [number, scalar, output] : llvm::enumerate(scalars, outputs)) {
      Level level = fusion.getLevel(number);
      qexec::StoreOp::create(b, static_cast<qexec::Level>(level), scalar,
                             output);
      Value result = fusion.getResult(number);
      for (auto [operand, input] : llvm::enumerate(fusion.getInputs()))
        if (sizeOf(input) == sizeOf(result) &&
            bytesOf(input) == bytesOf(result) &&
            positionsRead[operand] == std::set{getPosition(level)})
          kernel.mayOverwrite.insert({number, operand});
    }
  }

  void buildScatter(ScatterAddOp op, Value output, bool deterministic) {
    Index index =
        delinearize(getPosition(Level::Element), shapeOf(op.getUpdates()));
    Value update = get(op.getUpdates(), index, {});
    index[op.getDim()] =
        getDataIndex(get(op.getIndices(), index, {}), shapeOf(op)[op.getDim()]);
    auto [map, operands] = toMap(linearize(index, shapeOf(op)));
    qexec::AccumulateOp::create(b, update, output, map, operands,
                                deterministic);
  }

  void buildDecode(DecodeOp op) {
    // One tensor may serve as several parts, and each needs an argument.
    Block &body = *kernel.op.getBody();
    body.eraseArguments(qexec::KernelOp::kNumPositions,
                        fusion.getNumOperands());
    for (Value part : op.getParts()) {
      body.insertArgument(body.getNumArguments() - 1, getMemrefType(part),
                          b.getLoc());
      kernel.inputs.push_back(cast<BlockArgument>(part).getArgNumber());
    }
    positionsRead.clear();
    qexec::DecodeOp::create(b, op.getCodec(), op.getNumbers());
  }

  IndexExpr getDataIndex(Value data, int64_t size) {
    return addVariable(qexec::ClampOp::create(b, b.getIndexType(), data, size),
                       size);
  }

  /// The element of `tensor` at `index`, which is in range wherever `guard`
  /// holds.
  Value get(Value tensor, const Index &index, Value guard) {
    // A reduction or a transform is only ever read at this row or column, and
    // has no use for a guard.
    bool isUnique = isa_and_nonnull<ReduceOp, HadamardOp, ConstantOp>(
        tensor.getDefiningOp());
    IndexExpr position = isUnique ? 0 : linearize(index, shapeOf(tensor));
    for (Value under : {Value(), guard})
      if (Value known = elements[{tensor, under}][position])
        return known;
    Value scalar = compute(tensor, index, guard);
    return elements[{tensor, isUnique ? Value() : guard}][position] = scalar;
  }

  Value compute(Value tensor, const Index &index, Value guard) {
    if (auto argument = dyn_cast<BlockArgument>(tensor)) {
      IndexExpr position = linearize(index, shapeOf(tensor));
      positionsRead[argument.getArgNumber()].insert(position);
      auto [map, operands] = toMap(position);
      return qexec::LoadOp::create(
          b, ScalarBuilder::getScalarType(elementOf(tensor)),
          kernel.op.getMemrefs()[argument.getArgNumber()], map, operands,
          guard);
    }

    Operation *op = tensor.getDefiningOp();
    auto getOperand = [&](unsigned number) {
      return get(op->getOperand(number), getOperandIndex(op, number, index),
                 guard);
    };
    auto getPositionAsData = [&]() -> Value {
      auto [map, operands] = toMap(linearize(index, shapeOf(tensor)));
      return qexec::PositionOp::create(b, b.getI64Type(), map, operands);
    };
    if (isView(op))
      return getOperand(0);
    if (isa<IotaOp>(op))
      return getPositionAsData();
    if (auto constant = dyn_cast<ConstantOp>(op))
      return b.buildConstant(constant);
    if (auto reduce = dyn_cast<ReduceOp>(op);
        reduce && reduce.getKind() != ReduceKind::Mean)
      return computeReduction(reduce);
    if (auto transform = dyn_cast<HadamardOp>(op)) {
      Value input =
          get(transform.getInput(),
              delinearize(getPosition(Level::Element), shapeOf(tensor)), {});
      return qexec::HadamardOp::create(b, input.getType(), input,
                                       transform.getTransposed());
    }
    if (auto concat = dyn_cast<ConcatOp>(op))
      return computeConcat(concat, 0, index, guard);
    if (auto random = dyn_cast<RandomBitsOp>(op)) {
      Value key = get(random.getKey(), {}, {});
      return b.buildRandomBits(key, random.getFirst(), getPositionAsData());
    }
    if (auto gather = dyn_cast<GatherOp>(op)) {
      Index source = index;
      source[gather.getDim()] = getDataIndex(
          getOperand(1), shapeOf(gather.getInput())[gather.getDim()]);
      return get(gather.getInput(), source, guard);
    }
    if (op->hasTrait<OpTrait::Elementwise>())
      if (Value scalar = b.buildElementwise(
              op,
              llvm::map_to_vector(llvm::seq(op->getNumOperands()), getOperand)))
        return scalar;

    op->emitOpError("should have been decomposed before it reached a kernel");
    hasFailed = true;
    return arith::ConstantOp::create(
        b, b.getZeroAttr(ScalarBuilder::getScalarType(elementOf(tensor))));
  }

  Value computeReduction(ReduceOp op) {
    ReductionDomain domain(op);
    Type element = elementOf(op), wide = b.getWideType(element);
    Value input = get(op.getInput(),
                      domain.getInputIndex(getPosition(Level::Element)), {});
    qexec::Combiner combiner =
        op.getKind() == ReduceKind::Sum   ? qexec::Combiner::Sum
        : op.getKind() == ReduceKind::Max ? qexec::Combiner::Max
                                          : qexec::Combiner::Min;
    Value total = qexec::ReduceOp::create(
        b, wide, domain.reducesRows ? qexec::Level::Row : qexec::Level::Column,
        combiner, b.buildConversion(input, element, wide));
    return b.buildConversion(total, wide, element);
  }

  /// Chooses among the pieces from number `first` on.
  Value computeConcat(ConcatOp op, unsigned first, const Index &index,
                      Value guard) {
    auto getPiece = [&](Value pieceGuard) {
      return get(op.getInputs()[first], getOperandIndex(op, first, index),
                 pieceGuard);
    };
    int64_t end = 0;
    for (Value piece : op.getInputs().take_front(first + 1))
      end += shapeOf(piece)[op.getDim()];
    const IndexExpr &along = index[op.getDim()];
    if (first + 1 == op.getInputs().size() || along.getMax() < end)
      return getPiece(guard);
    if (along.getMin() >= end)
      return computeConcat(op, first + 1, index, guard);

    auto [map, operands] = toMap(along);
    Value isHere = qexec::BelowOp::create(b, b.getI1Type(), map, operands, end);
    auto narrow = [&](Value condition) {
      return guard ? arith::AndIOp::create(b, guard, condition).getResult()
                   : condition;
    };
    Value here = getPiece(narrow(isHere));
    return arith::SelectOp::create(
        b, isHere, here,
        computeConcat(op, first + 1, index, narrow(b.buildNot(isHere))));
  }

  FusionOp fusion;
  ScalarBuilder b;
  Kernel kernel;
  SmallVector<Value> variables;
  IndexExpr row, column, band;
  /// By tensor and guard, then by position.
  DenseMap<std::pair<Value, Value>, std::map<IndexExpr, Value>> elements;
  SmallVector<std::set<IndexExpr>> positionsRead;
  bool hasFailed = false;
};
} // namespace

const Kernel *KernelLibrary::get(FusionOp fusion) {
  const Kernel *&kernel = assigned[fusion];
  if (kernel)
    return kernel;
  llvm::hash_code hash(0);
  fusion->walk([&](Operation *op) {
    hash =
        llvm::hash_combine(hash, OperationEquivalence::computeHash(
                                     op, OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::IgnoreLocations));
  });
  for (auto [other, built] : known[hash])
    if (other->getAttrDictionary() == fusion->getAttrDictionary() &&
        OperationEquivalence::isRegionEquivalentTo(
            &other.getBodyRegion(), &fusion.getBodyRegion(),
            OperationEquivalence::IgnoreLocations))
      return kernel = built;

  std::optional<Kernel> built =
      KernelBuilder(fusion, nameKernel(fusion, kernels.size()))
          .build(deterministic);
  if (!built)
    return nullptr;
  symbols.insert(built->op);
  kernel = &kernels.emplace_back(std::move(*built));
  known[hash].emplace_back(fusion, kernel);
  return kernel;
}
