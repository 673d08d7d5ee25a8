//===- ConvertQuipToExec.cpp - Tensors become buffers, ops commands -------===//

#include "BufferAssignment.h"
#include "dialects/Quip/ShardOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Threading.h"
#include "quipc/Analysis/Indexing.h"
#include "quipc/Codegen/ScalarOps.h"
#include "quipc/Passes.h"
#include "quipc/Providers/Providers.h"
#include "quipc/Support/Stages.h"

namespace quipc {
#define GEN_PASS_DEF_CONVERTQUIPTOEXECPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// An all-reduce of at most this size can start while backward makes the next.
static constexpr int64_t kBucketBytes = 32 << 20;

namespace {
class CommandBuilder {
public:
  CommandBuilder(func::FuncOp function, StepEditor &editor,
                 KernelLibrary &kernels, const Providers &providers,
                 BufferAssignment assignment)
      : editor(editor), kernels(kernels), providers(providers),
        assignment(std::move(assignment)),
        b(function.getLoc(), function.front().getTerminator()),
        allLinks(kLinks.get(function)), links(allLinks) {
    for (WriteOp write : function.getOps<WriteOp>())
      written.insert(editor.getState(write));
  }

  /// Sends what the phases before `phase` have made, and receives what it
  /// needs.
  void beginPhase(int64_t phase) {
    for (; !links.empty(); links.consume_front()) {
      auto end = editor.symbols.lookup<StateOp>(links.front().getAttr());
      bool sends = written.contains(end);
      if (*end.getPhase() > phase || (*end.getPhase() == phase && sends))
        return;
      Value data = createBytes(getBuffer(end), bytesOf(end.getType()));
      Type token = b.getType<qexec::TokenType>();
      if (sends)
        qexec::SendOp::create(b, token, data, *end.getChannel(),
                              *end.getPhase(), IntegerAttr(), ValueRange());
      else
        qexec::ReceiveOp::create(b, token, data, *end.getChannel(),
                                 *end.getPhase(), IntegerAttr(), ValueRange());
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
    if (isa<ReadOp, WriteOp>(op) || isView(op))
      return success();
    if (!isa<FusionOp>(op) && !isLibraryCall(op))
      return op->emitOpError("should have been fused");

    if (auto gather = dyn_cast<AllGatherOp>(op)) {
      int64_t ranks = editor.getRanks();
      buffers[gather] = createTemporary(ranks * bytesOf(gather.getInput()));
      return convertShardLink<qexec::AllGatherOp>(
          op, ranks * sizeOf(gather.getInput()));
    }
    for (Value result : op->getResults())
      buffers[result] = createBuffer(result);
    if (auto scatter = dyn_cast<ReduceScatterOp>(op))
      return convertShardLink<qexec::ReduceScatterOp>(op, sizeOf(scatter));
    if (auto fusion = dyn_cast<FusionOp>(op))
      return convertFusion(fusion);
    return op->hasTrait<Collective>()
               ? convertCollective(op)
               : convertCall(cast<LibraryOpInterface>(op));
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
      if (state.getOnHost())
        buffer.setSpace(qexec::Space::Host);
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

  /// The elements of `value`, which lies in a state, from `first` on.
  Value createPiece(Value value, int64_t first, int64_t count) {
    auto whole = buffers.at(value).getDefiningOp<qexec::BufferOp>();
    Type element = elementOf(value);
    qexec::BufferOp piece = createTemporary(count * elementBytes(element));
    piece.setSegment(whole.getSegment());
    piece.setOffset(*whole.getOffset() + first * elementBytes(element));
    return qexec::ViewOp::create(
        b, MemRefType::get({count}, ScalarBuilder::getScalarType(element)),
        piece);
  }

  LogicalResult convertCollective(Operation *op) {
    Value data = op->getResult(0);
    if (buffers.at(data) != buffers.at(op->getOperand(0)))
      return op->emitOpError("cannot work in place, as its state is in use");
    Type token = b.getType<qexec::TokenType>();
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](AgreeOp) {
          qexec::AgreeOp::create(b, token, createFlatView(data), ValueRange());
          return success();
        })
        .Case([&](AllReduceOp reduce) {
          qexec::Combiner combiner =
              *qexec::symbolizeCombiner(stringifyReduceKind(reduce.getKind()));
          for (Value bucket : createBuckets(data))
            qexec::AllReduceOp::create(b, token, bucket, combiner,
                                       ValueRange());
          return success();
        })
        .Default([](Operation *other) {
          return other->emitOpError("is a collective without a link");
        });
  }

  template <typename LinkOp>
  LogicalResult convertShardLink(Operation *op, int64_t resultSize) {
    Value base = stripViews(op->getOperand(0));
    std::optional<StridedLayout> layout =
        getLibraryLayout(op->getOpOperand(0), base);
    if (!layout)
      return op->emitOpError("needs a dense operand");
    Value source = createView(base, *layout),
          destination =
              createView(op->getResult(0), StridedLayout::dense({resultSize}));
    LinkOp::create(b, b.getType<qexec::TokenType>(), source, destination,
                   ValueRange());
    return success();
  }

  /// Only the parts of a state with one place can be told apart.
  SmallVector<Value> createBuckets(Value data) {
    auto whole = buffers.at(data).getDefiningOp<qexec::BufferOp>();
    if (!whole.getOffset() || whole.getPerMicroBatch())
      return {createFlatView(data)};
    SmallVector<Value> buckets;
    int64_t size = sizeOf(data),
            most = kBucketBytes / elementBytes(elementOf(data));
    for (int64_t first = 0; first < size; first += most)
      buckets.push_back(createPiece(data, first, std::min(most, size - first)));
    return buckets;
  }

  /// As where a scatter adds to the state that it starts from.
  bool copiesOntoItself(FusionOp op) const {
    if (op.getNumResults() != 1 || op.getInputs().size() != 1)
      return false;
    return llvm::all_of(op.getBody()->without_terminator(),
                        llvm::IsaPred<CopyOp>) &&
           op.getInputs().front().getDefiningOp<ReadOp>() &&
           buffers.at(op.getResult(0)) == buffers.at(op.getInputs().front());
  }

  LogicalResult convertFusion(FusionOp op) {
    if (copiesOntoItself(op))
      return success();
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
                            outputs, ValueRange(), qexec::ArgumentsAttr(),
                            qexec::WorkAttr());
    return success();
  }

  LogicalResult convertCall(LibraryOpInterface op) {
    SmallVector<Value> inputs, outputs;
    for (OpOperand &operand : op->getOpOperands()) {
      Value base = stripViews(operand.get());
      std::optional<StridedLayout> layout = getLibraryLayout(operand, base);
      if (!layout)
        return op->emitOpError() << "cannot take operand "
                                 << operand.getOperandNumber() << " as strides";
      inputs.push_back(createView(base, *layout));
    }
    for (Value result : op->getResults())
      outputs.push_back(
          createView(result, StridedLayout::dense(shapeOf(result))));
    int64_t bytes = providers.getWorkspaceBytes(op);
    auto call = qexec::CallOp::create(
        b, b.getType<qexec::TokenType>(), inputs, outputs,
        createBytes(createTemporary(bytes), bytes), ValueRange(), StringAttr());

    Block &body = call.getBodyRegion().emplaceBlock();
    Operation *own = OpBuilder::atBlockEnd(&body).clone(*op);
    for (OpOperand &operand : own->getOpOperands())
      operand.set(body.addArgument(operand.get().getType(), op.getLoc()));
    return success();
  }

  StepEditor &editor;
  KernelLibrary &kernels;
  const Providers &providers;
  BufferAssignment assignment;
  ImplicitLocOpBuilder b;
  DenseMap<Value, Value> buffers;
  DenseMap<StateOp, qexec::BufferOp> stateBuffers;
  SmallVector<FlatSymbolRefAttr> allLinks;
  /// The ends of channels that have no command yet.
  ArrayRef<FlatSymbolRefAttr> links;
  DenseSet<StateOp> written;
};

struct ConvertQuipToExecPass
    : quipc::impl::ConvertQuipToExecPassBase<ConvertQuipToExecPass> {
  void runOnOperation() override {
    if (failed(convert()))
      signalPassFailure();
  }

  static void scheduleInOnePhase(func::FuncOp function) {
    SmallVector<TurnAttr> order;
    for (int64_t microBatch : llvm::seq(StepEditor::getMicroBatches(function)))
      order.push_back(TurnAttr::get(function.getContext(), 0, microBatch));
    kSchedule.set(function, order);
  }

  LogicalResult convert() {
    StepEditor editor(getOperation());
    for (StateOp state : getOperation().getOps<StateOp>())
      if (!state.getOffset() && !state.getChannel())
        return state.emitOpError("should have been laid out");

    for (func::FuncOp function : editor.getLossFunctions())
      if (!kSchedule.has(function))
        scheduleInOnePhase(function);

    if (failed(Providers::of(getOperation())))
      return failure();
    KernelLibrary kernels(editor.symbols,
                          TargetAttr::of(getOperation()).getDeterministic());
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    auto buildKernels = [&](func::FuncOp function) {
      return success(
          llvm::all_of(function.getOps<FusionOp>(),
                       [&](FusionOp fusion) { return kernels.get(fusion); }));
    };
    std::vector<BufferAssignment> assignments;
    for (func::FuncOp function : functions) {
      if (failed(buildKernels(function)))
        return failure();
      assignments.push_back(assignBuffers(function, editor, kernels));
      // That may have added copies. The threads below must build no kernel.
      if (failed(buildKernels(function)))
        return failure();
    }
    return failableParallelForEachN(
        &getContext(), 0, functions.size(), [&](size_t number) {
          func::FuncOp function = functions[number];
          FailureOr<Providers> providers = Providers::of(getOperation());
          CommandBuilder commands(function, editor, kernels, *providers,
                                  std::move(assignments[number]));
          SmallVector<Operation *> converted = llvm::to_vector(
              llvm::make_pointer_range(function.front().without_terminator()));
          for (Operation *op : converted)
            if (failed(commands.convert(op)))
              return failure();
          commands.beginPhase(std::numeric_limits<int64_t>::max());
          for (Operation *op : llvm::reverse(converted))
            op->erase();
          return success();
        });
  }
};
} // namespace
