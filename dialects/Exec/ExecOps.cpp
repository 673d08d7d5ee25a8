//===- ExecOps.cpp - The qexec dialect ------------------------------------===//

#include "dialects/Exec/GroupedOps.h"
#include "dialects/Exec/QuantOps.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;

#include "dialects/Exec/ExecDialect.cpp.inc"
#include "dialects/Exec/ExecEnums.cpp.inc"
#include "dialects/Exec/ExecInterfaces.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/Exec/ExecAttrs.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/Exec/ExecTypes.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/Exec/ExecOps.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/Exec/GroupedOps.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/Exec/QuantOps.cpp.inc"

void ExecDialect::initialize() {
  addAttributes<ArgumentsAttr, PointerAttr, TensorMapAttr, WorkAttr>();
  addTypes<BufferType, TokenType>();
  addOperations<
#define GET_OP_LIST
#include "dialects/Exec/ExecOps.cpp.inc"
      >();
  addOperations<DecodeOp, HadamardOp, LiveRowsOp>();
}

LogicalResult ExecDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute attribute) {
  return quip::verifyAnnotation(op, attribute);
}

bool qexec::overlap(BufferOp one, BufferOp other) {
  return one == other ||
         (one.getSegment() && one.getSegment() == other.getSegment() &&
          *one.getOffset() < *other.getOffset() + other.getBytes() &&
          *other.getOffset() < *one.getOffset() + one.getBytes());
}

StridedLayout qexec::getLayoutOf(Value view) {
  auto type = cast<MemRefType>(view.getType());
  // MLIR would build and simplify an affine expression for these.
  if (type.getLayout().isIdentity() && type.getNumElements() > 0)
    return StridedLayout::dense(type.getShape());
  StridedLayout layout;
  layout.shape.assign(type.getShape());
  std::tie(layout.strides, layout.offset) = type.getStridesAndOffset();
  return layout;
}

SmallVector<Operation *> qexec::getSteps(Operation *command) {
  auto listCommands = [](Region &region) {
    return llvm::to_vector(llvm::make_pointer_range(region.getOps()));
  };
  if (auto choice = dyn_cast<ChoiceOp>(command))
    return listCommands(*llvm::max_element(
        choice.getAlternatives(), [](Region &lhs, Region &rhs) {
          return llvm::range_size(lhs.getOps<CallOp>()) <
                 llvm::range_size(rhs.getOps<CallOp>());
        }));
  SmallVector<Operation *> steps = {command};
  if (auto call = dyn_cast<CallOp>(command))
    llvm::append_range(steps, listCommands(call.getEpilogue()));
  return steps;
}

SmallVector<MemoryEffects::EffectInstance>
qexec::getEffects(Operation *command) {
  SmallVector<MemoryEffects::EffectInstance> effects;
  command->walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (isa<CommandOpInterface>(op) && !isa<ChoiceOp>(op))
      cast<MemoryEffectOpInterface>(op).getEffects(effects);
  });
  return effects;
}

SmallVector<Access> qexec::getAccesses(Operation *command) {
  SmallVector<Access> accesses;
  for (const MemoryEffects::EffectInstance &effect : getEffects(command))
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
  int64_t segment = getSegment().value_or(kFirstModuleSegment);
  if (segment < kFirstModuleSegment &&
      (segment == kHostArenaSegment || segment == kHostStateSegment) !=
          (getSpace() == Space::Host))
    return emitOpError("lies in a segment of another space");
  return success();
}

LogicalResult HostCopyOp::verify() {
  auto getSpace = [](Value view) {
    return view.getDefiningOp<ViewOp>() ? getBufferOf(view).getSpace()
                                        : Space::Device;
  };
  if (getSpace(getSource()) == getSpace(getDestination()))
    return emitOpError("must copy between the device and the host");
  return success();
}

LogicalResult ViewOp::verify() {
  auto buffer = getBuffer().getDefiningOp<BufferOp>();
  MemRefType type = getType();
  if (!buffer || !(type.getLayout().isIdentity() || type.isStrided()))
    return emitOpError("must be a strided view of a qexec.buffer");
  StridedLayout layout = getLayoutOf(*this);
  int64_t last = layout.offset;
  for (auto [size, stride] : llvm::zip(layout.shape, layout.strides))
    last += (size - 1) * stride;
  if ((last + 1) * ((type.getElementTypeBitWidth() + 7) / 8) >
      buffer.getBytes())
    return emitOpError("reaches outside its buffer");
  return success();
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  Operation *found = symbols.lookupNearestSymbolFrom(*this, getKernelAttr());
  if (isa_and_nonnull<ExternalKernelOp>(found))
    return success();
  auto kernel = dyn_cast_or_null<KernelOp>(found);
  if (!kernel)
    return emitOpError() << getKernelAttr() << " is not a kernel";
  if (getArguments())
    return emitOpError("has arguments, which a generated kernel does not take");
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

/// They run in order, so none has edges of its own.
static LogicalResult verifySteps(Region &region) {
  for (Operation &op : region.getOps()) {
    auto call = dyn_cast<CallOp>(op);
    if ((!isa<LaunchOp>(op) && (!call || !call.getEpilogue().empty())) ||
        !op.use_empty() || !cast<CommandOpInterface>(op).getAfter().empty())
      return region.getParentOp()->emitOpError(
          "can hold only launches and plain calls, without edges");
  }
  return success();
}

LogicalResult CallOp::verifyRegions() {
  Block &body = getBodyRegion().front();
  if (!llvm::hasSingleElement(body) || !quip::isLibraryCall(&body.front()) ||
      !llvm::equal(body.front().getOperands(), body.getArguments()))
    return emitOpError("must hold one library op, on its body's arguments");
  auto holds = [](Value view, Value tensor) {
    auto type = cast<MemRefType>(view.getType());
    return type.getShape() == quip::shapeOf(tensor) &&
           type.getElementTypeBitWidth() ==
               quip::typeOf(tensor).getElementTypeBitWidth();
  };
  if (!llvm::equal(getInputs(), body.getArguments(), holds) ||
      !llvm::equal(getOutputs(), body.front().getResults(), holds))
    return emitOpError("needs a view for each of its op's tensors");
  return verifySteps(getEpilogue());
}

LogicalResult ChoiceOp::verifyRegions() {
  if (getAlternatives().empty() ||
      llvm::any_of(getAlternatives(),
                   [](Region &region) { return region.front().empty(); }))
    return emitOpError("needs alternatives, each with a command");
  return success(llvm::all_of(getAlternatives(), [](Region &alternative) {
    return succeeded(verifySteps(alternative));
  }));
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
