//===- ConvertQuipToExec.cpp - Tensors become buffers, ops commands -------===//

#include "BufferAssignment.h"
#include "ScalarOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Passes.h"
#include "quipc/Support/Stages.h"
#include "quipc/Transforms/Costs.h"

namespace quipc {
#define GEN_PASS_DEF_CONVERTQUIPTOEXECPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// An all-reduce of at most this size can start while backward makes the next.
static constexpr int64_t kBucketBytes = 32 << 20;

static int64_t getWorkspaceBytes(MatmulOp op) {
  return target::getProductWorkspaceBytes(sizeOf(op),
                                          shapeOf(op.getLhs()).back());
}

static int64_t getWorkspaceBytes(ConvolutionOp op) {
  auto [input, filter, output] = op.getTensors();
  return target::getWorkspaceBytes({bytesOf(input), bytesOf(filter),
                                    bytesOf(output), shapeOf(filter).back(),
                                    shapeOf(output).back()});
}

static int64_t getWorkspaceBytes(FusedAttentionOp op, bool deterministic) {
  return target::getForwardWorkspaceBytes(
      getCard(op).getGeneration(),
      describeAttention(op, op.getBias(), deterministic));
}

static int64_t getWorkspaceBytes(FusedAttentionBackwardOp op,
                                 bool deterministic) {
  return target::getBackwardWorkspaceBytes(
      getCard(op).getGeneration(),
      describeAttention(op, op.getBias(), deterministic));
}

namespace {
class CommandBuilder {
public:
  CommandBuilder(func::FuncOp function, StepEditor &editor,
                 KernelLibrary &kernels, bool deterministic)
      : editor(editor), kernels(kernels), deterministic(deterministic),
        assignment(assignBuffers(function, editor, kernels)),
        b(function.getLoc(), function.front().getTerminator()) {
    if (auto names = function->getAttrOfType<ArrayAttr>(kLinksAttr))
      links = names.getValue();
    for (WriteOp write : function.getOps<WriteOp>())
      written.insert(editor.getState(write));
  }

  /// Sends what the phases before `phase` have made, and receives what it
  /// needs.
  void beginPhase(int64_t phase) {
    for (; !links.empty(); links.consume_front()) {
      auto end = editor.symbols.lookup<StateOp>(
          cast<FlatSymbolRefAttr>(links.front()).getAttr());
      bool sends = written.contains(end);
      if (*end.getPhase() > phase || (*end.getPhase() == phase && sends))
        return;
      Value data = createBytes(getBuffer(end), bytesOf(end.getType()));
      Type token = b.getType<qexec::TokenType>();
      if (sends)
        qexec::SendOp::create(b, token, data, *end.getChannel(),
                              *end.getPhase(), ValueRange());
      else
        qexec::ReceiveOp::create(b, token, data, *end.getChannel(),
                                 *end.getPhase(), ValueRange());
    }
  }

  LogicalResult convert(Operation *op) {
    b.setLoc(op->getLoc());
    if (auto read = dyn_cast<ReadOp>(op)) {
      StateOp state = editor.getState(read);
      if (state.getPhase())
        beginPhase(*state.getPhase());
      buffers[read] = getBuffer(state);
    }
    if (isa<AllReduceOp, AgreeOp>(op)) {
      TypeSwitch<Operation *>(op).Case<AllReduceOp, AgreeOp>(
          [&](auto link) { convertLink(link, editor.getState(link)); });
      return success();
    }
    if (isa<ReadOp, WriteOp>(op) || isView(op))
      return success();
    if (!isa<FusionOp>(op) && !isLibraryCall(op))
      return op->emitOpError("should have been fused");

    for (Value result : op->getResults())
      buffers[result] = createBuffer(result);
    if (auto fusion = dyn_cast<FusionOp>(op))
      return convertFusion(fusion);
    SmallVector<Value> inputs;
    for (OpOperand &operand : op->getOpOperands()) {
      Value base = stripViews(operand.get());
      std::optional<StridedLayout> layout = getLibraryLayout(operand, base);
      if (!layout)
        return op->emitOpError() << "cannot take operand "
                                 << operand.getOperandNumber() << " as strides";
      inputs.push_back(createView(base, *layout));
    }
    TypeSwitch<Operation *>(op)
        .Case([&](MatmulOp product) { convertMatmul(product, inputs); })
        .Case([&](ConvolutionOp call) { convertConvolution(call, inputs); })
        .Case<FusedAttentionOp, FusedAttentionBackwardOp>(
            [&](auto attention) { convertAttention(attention, inputs); });
    return success();
  }

private:
  qexec::BufferOp createTemporary(int64_t bytes) {
    return qexec::BufferOp::create(b, b.getType<qexec::BufferType>(), bytes,
                                   IntegerAttr(), IntegerAttr());
  }

  Value getBuffer(StateOp state) {
    qexec::BufferOp &buffer = stateBuffers[state];
    if (!buffer) {
      buffer = createTemporary(bytesOf(state.getType()));
      buffer.setSegment(state.getSegment());
      buffer.setOffset(state.getOffset());
      buffer.setPerMicroBatch(state.getCopies() > 1);
    }
    return buffer;
  }

  Value createBuffer(Value result) {
    if (StateOp state = assignment.states.lookup(result))
      return getBuffer(state);
    if (Value operand = assignment.overwritten.lookup(result))
      return buffers.at(operand);
    return createTemporary(bytesOf(result));
  }

  Value createView(Value base, const StridedLayout &layout) {
    auto strides =
        StridedLayoutAttr::get(b.getContext(), layout.offset, layout.strides);
    auto type = MemRefType::get(
        layout.shape, ScalarBuilder::getScalarType(elementOf(base)), strides);
    return qexec::ViewOp::create(b, type.canonicalizeStridedLayout(),
                                 buffers.at(base));
  }

  Value createFlatView(Value base) {
    auto type = MemRefType::get({sizeOf(base)},
                                ScalarBuilder::getScalarType(elementOf(base)));
    return qexec::ViewOp::create(b, type, buffers.at(base));
  }

  Value createBytes(Value buffer, int64_t bytes) {
    return qexec::ViewOp::create(b, MemRefType::get({bytes}, b.getI8Type()),
                                 buffer);
  }

  Value createWorkspace(int64_t bytes) {
    return createBytes(createTemporary(bytes), bytes);
  }

  /// The elements of `state` from `first` on, as a buffer of their own.
  Value createPiece(StateOp state, int64_t first, int64_t count) {
    Type element = state.getType().getElementType();
    qexec::BufferOp buffer = createTemporary(count * elementBytes(element));
    buffer.setSegment(state.getSegment());
    buffer.setOffset(*state.getOffset() + first * elementBytes(element));
    return qexec::ViewOp::create(
        b, MemRefType::get({count}, ScalarBuilder::getScalarType(element)),
        buffer);
  }

  void convertLink(AgreeOp, StateOp votes) {
    qexec::AgreeOp::create(
        b, b.getType<qexec::TokenType>(),
        createPiece(votes, 0, votes.getType().getNumElements()), ValueRange());
  }

  void convertLink(AllReduceOp op, StateOp state) {
    auto combiner = op.getKind() == ReduceKind::Sum   ? qexec::Combiner::Sum
                    : op.getKind() == ReduceKind::Max ? qexec::Combiner::Max
                                                      : qexec::Combiner::Min;
    int64_t size = state.getType().getNumElements(),
            bucket =
                kBucketBytes / elementBytes(state.getType().getElementType());
    for (int64_t first = 0; first < size; first += bucket)
      qexec::AllReduceOp::create(
          b, b.getType<qexec::TokenType>(),
          createPiece(state, first, std::min(bucket, size - first)), combiner,
          ValueRange());
  }

  LogicalResult convertFusion(FusionOp op) {
    const Kernel *kernel = kernels.get(op);
    SmallVector<Value> inputs;
    for (auto [input, memref] :
         llvm::zip(kernel->inputs, qexec::KernelOp(kernel->op).getMemrefs())) {
      MemRefType::Builder type(cast<MemRefType>(memref.getType()));
      if (input.start != 0)
        type.setLayout(
            StridedLayoutAttr::get(b.getContext(), input.start, {1}));
      inputs.push_back(qexec::ViewOp::create(
          b, MemRefType(type), buffers.at(op.getInputs()[input.operand])));
    }
    SmallVector<Value> outputs = llvm::map_to_vector(
        op.getResults(), [&](Value result) { return createFlatView(result); });
    qexec::LaunchOp::create(b, b.getType<qexec::TokenType>(),
                            qexec::KernelOp(kernel->op).getSymName(), inputs,
                            outputs, ValueRange());
    return success();
  }

  void convertMatmul(MatmulOp op, ArrayRef<Value> inputs) {
    Shape shape(shapeOf(op));
    if (shape.size() == 2)
      shape.insert(shape.begin(), 1);
    Value output = createView(op, StridedLayout::dense(shape));
    qexec::MatmulOp::create(b, b.getType<qexec::TokenType>(), inputs[0],
                            inputs[1], op.getAddend() ? inputs[2] : Value(),
                            output, createWorkspace(getWorkspaceBytes(op)),
                            ValueRange());
  }

  void convertConvolution(ConvolutionOp op, ArrayRef<Value> inputs) {
    qexec::ConvolutionOp::create(
        b, b.getType<qexec::TokenType>(),
        static_cast<qexec::Computed>(op.getKind()), inputs,
        createView(op, StridedLayout::dense(shapeOf(op))),
        createWorkspace(getWorkspaceBytes(op)), op.getStride(), op.getPadding(),
        op.getDilation(), op.getGroups(), ValueRange());
  }

  /// Views of `joined` with the shapes of `parts`.
  SmallVector<Value> splitHeads(Value joined, ValueRange parts) {
    StridedLayout layout = StridedLayout::dense(shapeOf(joined));
    return llvm::map_to_vector(parts, [&](Value part) {
      layout.shape[2] = shapeOf(part)[2];
      Value view = createView(joined, layout);
      layout.offset += layout.shape[2] * layout.strides[2];
      return view;
    });
  }

  template <typename OpT>
  void convertAttention(OpT op, ArrayRef<Value> inputs) {
    Value seed = op.getSeed() ? inputs.consume_back() : Value();
    Value bias = op.getBias() ? inputs.consume_back() : Value();
    SmallVector<Value> outputs;
    if (op->getNumResults() == 1)
      outputs = splitHeads(op->getResult(0), op->getOperands().take_front(3));
    else
      for (Value result : op->getResults())
        outputs.push_back(
            createView(result, StridedLayout::dense(shapeOf(result))));
    qexec::AttentionOp::create(
        b, b.getType<qexec::TokenType>(), inputs, bias, seed, outputs,
        createWorkspace(getWorkspaceBytes(op, deterministic)), op.getScale(),
        op.getDropout(), op.getCausal(), ValueRange());
  }

  StepEditor &editor;
  KernelLibrary &kernels;
  bool deterministic;
  BufferAssignment assignment;
  ImplicitLocOpBuilder b;
  DenseMap<Value, Value> buffers;
  DenseMap<StateOp, qexec::BufferOp> stateBuffers;
  /// The ends of channels that have no command yet.
  ArrayRef<Attribute> links;
  DenseSet<StateOp> written;
};

struct ConvertQuipToExecPass
    : quipc::impl::ConvertQuipToExecPassBase<ConvertQuipToExecPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(convert()))
      signalPassFailure();
  }

  static void scheduleInOnePhase(func::FuncOp function) {
    SmallVector<int64_t> order;
    for (int64_t microBatch : llvm::seq(StepEditor::getMicroBatches(function)))
      order.append({0, microBatch});
    function->setAttr(kScheduleAttr,
                      DenseI64ArrayAttr::get(function.getContext(), order));
  }

  LogicalResult convert() {
    StepEditor editor(getOperation());
    for (StateOp state : getOperation().getOps<StateOp>())
      if (!state.getOffset() && !state.getChannel())
        return state.emitOpError("should have been laid out");

    for (func::FuncOp function : editor.getLossFunctions())
      if (!function->hasAttr(kScheduleAttr))
        scheduleInOnePhase(function);

    KernelLibrary kernels(editor.symbols, deterministic);
    SmallVector<Operation *> converted;
    for (func::FuncOp function :
         llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      for (FusionOp fusion : function.getOps<FusionOp>())
        if (!kernels.get(fusion))
          return failure();
      CommandBuilder commands(function, editor, kernels, deterministic);
      for (Operation *op : llvm::to_vector(llvm::make_pointer_range(
               function.front().without_terminator()))) {
        if (failed(commands.convert(op)))
          return failure();
        converted.push_back(op);
      }
      commands.beginPhase(std::numeric_limits<int64_t>::max());
    }
    for (Operation *op : llvm::reverse(converted))
      op->erase();
    return success();
  }
};
} // namespace
