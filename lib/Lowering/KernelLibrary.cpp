//===- KernelLibrary.cpp - Fusions as scalar kernels ----------------------===//

#include "KernelLibrary.h"
#include "dialects/Exec/QuantOps.h"
#include "dialects/Quip/QuantOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Codegen/ScalarOps.h"
#include "quipc/Support/Names.h"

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

/// Shrinks an argument to the part that is read, so that the chunks of a tensor
/// can share a kernel. Gives that part's start.
static int64_t narrow(BlockArgument memref,
                      const std::set<IndexExpr> &positions) {
  // Vectors stay aligned, whatever their type.
  constexpr int64_t kAlignment = 16;
  auto type = cast<MemRefType>(memref.getType());
  int64_t size = type.getNumElements(), start = size, end = 0;
  for (const IndexExpr &position : positions) {
    start = std::clamp<int64_t>(position.getMin(), 0, start);
    end = std::clamp(position.getMax() + 1, end, size);
  }
  start -= start % kAlignment;
  end += llvm::mod(-end, kAlignment);
  if (size % kAlignment != 0 || end <= start || 2 * (end - start) > size)
    return 0;
  memref.setType(MemRefType::get({end - start}, type.getElementType()));
  for (Operation *user : memref.getUsers()) {
    auto load = cast<qexec::LoadOp>(user);
    load.setMap(AffineMap::get(load.getMap().getNumDims(), 0,
                               load.getMap().getResult(0) - start));
  }
  return start;
}

static bool isInRange(const Index &index, ArrayRef<int64_t> shape) {
  return llvm::equal(index, shape, [](const IndexExpr &along, int64_t size) {
    return along.getMin() >= 0 && along.getMax() < size;
  });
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
        kernel.inputs.push_back(
            {operand, narrow(kernel.op.getBody()->getArgument(argument),
                             positionsRead[operand])});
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

  /// This column's positions in each piece of the rows of `tensor`, which may
  /// be longer than the kernel's.
  SmallVector<IndexExpr> getPieces(Value tensor) const {
    FusionOp op = fusion;
    int64_t length = sizeOf(tensor) / op.getRows();
    SmallVector<IndexExpr> positions;
    for (int64_t start = 0; start < length; start += op.getColumns())
      positions.push_back(row * length + column + start);
    return positions;
  }

  Value getAt(Value tensor, const IndexExpr &position) {
    return get(tensor, delinearize(position, shapeOf(tensor)), {});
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

  struct Store {
    Value scalar;
    IndexExpr position;
  };

  /// A result has a store for each of its pieces.
  SmallVector<Store> computeResult(Value result, Level level) {
    IndexExpr own = getPosition(level);
    if (sizeOf(result) == own.getMax() + 1)
      return {{getAt(result, own), own}};
    SmallVector<Store> stores;
    auto concat = result.getDefiningOp<ConcatOp>();
    if (!concat || !concat.getByPiece()) {
      for (const IndexExpr &position : getPieces(result))
        stores.push_back({getAt(result, position), position});
      return stores;
    }
    for (auto [number, piece] : llvm::enumerate(concat.getInputs())) {
      Index index = delinearize(own, shapeOf(piece));
      stores.push_back(
          {get(piece, index, {}),
           linearize(index, shapeOf(result)) + shapeOf(piece).back() * number});
    }
    return stores;
  }

  void buildStores(ValueRange outputs) {
    SmallVector<SmallVector<Store>> results;
    for (auto [number, result] :
         llvm::enumerate(fusion.getBody()->getTerminator()->getOperands()))
      results.push_back(computeResult(result, fusion.getLevel(number)));
    if (hasFailed)
      return;
    for (auto [number, stores, output] : llvm::enumerate(results, outputs)) {
      std::set<IndexExpr> written;
      for (const auto &[scalar, position] : stores) {
        auto store = qexec::StoreOp::create(
            b, static_cast<qexec::Level>(fusion.getLevel(number)), scalar,
            output, AffineMapAttr());
        if (stores.size() > 1)
          store.setPositionAttr(AffineMapAttr::get(AffineMap::get(
              2, 0, position.toAffine(b.getContext(), std::identity()))));
        written.insert(position);
      }
      Value result = fusion.getResult(number);
      for (auto [operand, input] : llvm::enumerate(fusion.getInputs()))
        if (sizeOf(input) == sizeOf(result) &&
            bytesOf(input) == bytesOf(result) &&
            positionsRead[operand] == written)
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
      kernel.inputs.push_back({cast<BlockArgument>(part).getArgNumber()});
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
    // A reduction is only ever read at this row or column, and has no use for a
    // guard.
    bool isUnique =
        isa_and_nonnull<ReduceOp, ConstantOp>(tensor.getDefiningOp());
    // Or each write to a slice would double the work for all earlier ones.
    if (tensor.getDefiningOp<ConcatOp>() && isInRange(index, shapeOf(tensor)))
      guard = {};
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
      auto [map, operands] = toMap(linearize(index, shapeOf(tensor)) -
                                   row * shapeOf(tensor).back());
      return qexec::LoadOp::create(
          b, elementOf(tensor), transformRow(transform), map, operands, guard);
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

  Value transformRow(HadamardOp op) {
    if (Value known = transformedRows.lookup(op))
      return known;
    SmallVector<Value> pieces;
    for (const IndexExpr &position : getPieces(op))
      pieces.push_back(getAt(op.getInput(), position));
    return transformedRows[op] = qexec::HadamardOp::create(
               b, MemRefType::get({shapeOf(op).back()}, elementOf(op)), pieces,
               op.getTransposed());
  }

  Value combine(ReduceKind kind, Value lhs, Value rhs) {
    bool isFloat = isa<FloatType>(lhs.getType());
    if (kind == ReduceKind::Sum)
      return isFloat ? b.createOrFold<arith::AddFOp>(lhs, rhs)
                     : b.createOrFold<arith::AddIOp>(lhs, rhs);
    if (kind == ReduceKind::Max)
      return isFloat ? b.createOrFold<arith::MaximumFOp>(lhs, rhs)
                     : b.createOrFold<arith::MaxSIOp>(lhs, rhs);
    return isFloat ? b.createOrFold<arith::MinimumFOp>(lhs, rhs)
                   : b.createOrFold<arith::MinSIOp>(lhs, rhs);
  }

  Value computeReduction(ReduceOp op) {
    ReductionDomain domain(op);
    Type element = elementOf(op), wide = b.getWideType(element);
    Value input;
    for (const IndexExpr &position : getPieces(op.getInput())) {
      Value piece = b.buildConversion(
          get(op.getInput(), domain.getInputIndex(position), {}), element,
          wide);
      input = input ? combine(op.getKind(), input, piece) : piece;
    }
    qexec::Combiner combiner =
        op.getKind() == ReduceKind::Sum   ? qexec::Combiner::Sum
        : op.getKind() == ReduceKind::Max ? qexec::Combiner::Max
                                          : qexec::Combiner::Min;
    Value total = qexec::ReduceOp::create(
        b, wide, domain.reducesRows ? qexec::Level::Row : qexec::Level::Column,
        combiner, input);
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
    auto within = [&](Value condition) {
      return guard ? arith::AndIOp::create(b, guard, condition).getResult()
                   : condition;
    };
    Value here = getPiece(within(isHere));
    return arith::SelectOp::create(
        b, isHere, here,
        computeConcat(op, first + 1, index, within(b.buildNot(isHere))));
  }

  FusionOp fusion;
  ScalarBuilder b;
  Kernel kernel;
  SmallVector<Value> variables;
  IndexExpr row, column, band;
  /// By tensor and guard, then by position.
  DenseMap<std::pair<Value, Value>, std::map<IndexExpr, Value>> elements;
  SmallVector<std::set<IndexExpr>> positionsRead;
  DenseMap<Operation *, Value> transformedRows;
  bool hasFailed = false;
};
} // namespace

static llvm::hash_code hashBody(Operation *parent) {
  llvm::hash_code hash(0);
  parent->getRegion(0).walk([&](Operation *op) {
    hash =
        llvm::hash_combine(hash, OperationEquivalence::computeHash(
                                     op, OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::IgnoreLocations));
  });
  return hash;
}

static bool haveSameBody(Operation *one, Operation *other) {
  return OperationEquivalence::isRegionEquivalentTo(
      &one->getRegion(0), &other->getRegion(0),
      OperationEquivalence::IgnoreLocations);
}

qexec::KernelOp KernelLibrary::share(qexec::KernelOp built) {
  auto getDomain = [](qexec::KernelOp op) {
    return std::tuple(op.getRows(), op.getColumns(), op.getChunk(),
                      op.getWideIndices());
  };
  SmallVector<qexec::KernelOp, 1> &alike = distinct[hashBody(built)];
  for (qexec::KernelOp other : alike) {
    if (getDomain(other) == getDomain(built) && haveSameBody(other, built)) {
      built.erase();
      return other;
    }
  }
  symbols.insert(built);
  return alike.emplace_back(built);
}

const Kernel *KernelLibrary::get(FusionOp fusion) {
  if (const Kernel *seen = assigned.lookup(fusion))
    return seen;
  const Kernel *&kernel = assigned[fusion];
  auto &alike = known[hashBody(fusion)];
  for (auto [other, built] : alike)
    if (other->getAttrDictionary() == fusion->getAttrDictionary() &&
        haveSameBody(other, fusion))
      return kernel = built;

  StringRef function = fusion->getParentOfType<func::FuncOp>().getName();
  size_t &count = counts[function.split(kVariantSeparator).second];
  std::optional<Kernel> built =
      KernelBuilder(fusion, nameKernel(fusion, count++)).build(deterministic);
  if (!built)
    return nullptr;
  built->op = share(built->op);
  kernel = &kernels.emplace_back(std::move(*built));
  alike.emplace_back(fusion, kernel);
  return kernel;
}
