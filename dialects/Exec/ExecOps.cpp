//===- ExecOps.cpp - The qexec dialect ------------------------------------===//

#include "dialects/Exec/QuantOps.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;

#include "dialects/Exec/ExecDialect.cpp.inc"
#include "dialects/Exec/ExecEnums.cpp.inc"
#include "dialects/Exec/ExecInterfaces.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/Exec/ExecTypes.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/Exec/ExecOps.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/Exec/QuantOps.cpp.inc"

void ExecDialect::initialize() {
  addTypes<BufferType, TokenType>();
  addOperations<
#define GET_OP_LIST
#include "dialects/Exec/ExecOps.cpp.inc"
      >();
  addOperations<DecodeOp, HadamardOp>();
}

SmallVector<Access> qexec::getAccesses(Operation *command) {
  SmallVector<MemoryEffects::EffectInstance> effects;
  cast<MemoryEffectOpInterface>(command).getEffects(effects);
  SmallVector<Access> accesses;
  for (const MemoryEffects::EffectInstance &effect : effects)
    if (BufferOp buffer = getBufferOf(effect.getValue()); buffer.getBytes() > 0)
      accesses.push_back(
          {buffer, isa<MemoryEffects::Write>(effect.getEffect())});
  return accesses;
}

LogicalResult BufferOp::verify() {
  if (getBytes() < 0 || getOffset().value_or(0) < 0 ||
      getSegment().has_value() != getOffset().has_value())
    return emitOpError(
        "needs a size, and a place or none, without negative numbers");
  return success();
}

LogicalResult ViewOp::verify() {
  auto buffer = getBuffer().getDefiningOp<BufferOp>();
  MemRefType type = getType();
  if (!buffer || !type.isStrided())
    return emitOpError("must be a strided view of a qexec.buffer");
  auto [strides, last] = type.getStridesAndOffset();
  for (auto [size, stride] : llvm::zip(type.getShape(), strides))
    last += (size - 1) * stride;
  if ((last + 1) * ((type.getElementTypeBitWidth() + 7) / 8) >
      buffer.getBytes())
    return emitOpError("reaches outside its buffer");
  return success();
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel =
      symbols.lookupNearestSymbolFrom<KernelOp>(*this, getKernelAttr());
  if (!kernel)
    return emitOpError() << getKernelAttr() << " is not a kernel";
  // A kernel does not know where in a buffer its operand starts.
  auto matches = [](Type operand, Type argument) {
    auto type = cast<MemRefType>(operand);
    return type.areTrailingDimsContiguous(type.getRank()) &&
           MemRefType::get(type.getShape(), type.getElementType()) == argument;
  };
  if (!llvm::equal(getOperands().drop_back(getAfter().size()).getTypes(),
                   ValueRange(kernel.getMemrefs()).getTypes(), matches))
    return emitOpError("operands do not match the kernel's");
  return success();
}

LogicalResult MatmulOp::verify() {
  ArrayRef<int64_t> lhs = getLhs().getType().getShape(),
                    rhs = getRhs().getType().getShape();
  if (lhs.size() != 3 || rhs.size() != 3 || lhs[0] != rhs[0] ||
      lhs[2] != rhs[1] ||
      getOutput().getType().getShape() !=
          ArrayRef<int64_t>{lhs[0], lhs[1], rhs[2]})
    return emitOpError("needs batches of matrices that multiply");
  return success();
}

LogicalResult AttentionOp::verify() {
  if (getOutputs().size() != (isBackward() ? 3 : 2) ||
      (!isBackward() && getInputs().size() != 3))
    return emitOpError("needs 3 inputs and 2 outputs, or 6 and 3");
  return success();
}

LogicalResult KernelOp::verifyRegions() {
  Block::BlockArgListType arguments = getBody()->getArguments();
  if (arguments.size() <= kNumPositions ||
      !llvm::all_of(arguments.take_front(kNumPositions),
                    [](Value value) { return value.getType().isIndex(); }) ||
      !llvm::all_of(getMemrefs(), [](Value value) {
        return isa<MemRefType>(value.getType());
      }))
    return emitOpError("takes three indices, then memrefs");
  if (getRows() < 1 || getColumns() < 1 || getChunk() < 1 ||
      getRows() % getChunk() != 0)
    return emitOpError(
        "needs positive sizes, and a chunk that divides the rows");
  return success();
}

template <typename OpT>
static LogicalResult verifyPosition(OpT op) {
  AffineMap map = op.getMap();
  if (map.getNumResults() != 1 || map.getNumSymbols() != 0 ||
      map.getNumDims() != op.getIndices().size())
    return op.emitOpError("needs a map from its indices to one position");
  return success();
}

LogicalResult PositionOp::verify() { return verifyPosition(*this); }
LogicalResult BelowOp::verify() { return verifyPosition(*this); }
LogicalResult LoadOp::verify() { return verifyPosition(*this); }
LogicalResult AccumulateOp::verify() { return verifyPosition(*this); }

LogicalResult ReduceOp::verify() {
  if (getLevel() == Level::Element)
    return emitOpError("must be over a row or a column");
  return success();
}
