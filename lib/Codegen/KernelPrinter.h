//===- KernelPrinter.h - A kernel's scalar code as C++ ----------*- C++ -*-===//

#ifndef QUIPC_LIB_CODEGEN_KERNELPRINTER_H
#define QUIPC_LIB_CODEGEN_KERNELPRINTER_H

#include "dialects/Exec/QuantOps.h"
#include "quipc/Analysis/IndexExpr.h"
#include "quipc/Codegen/Emitters.h"
#include "llvm/Support/FormatVariadic.h"

namespace quipc {

/// What both emitters share. They print loops that define `row`, `column` and
/// `band`, and in each ask for the values that they need there.
class KernelPrinter {
public:
  using Value = mlir::Value;

  static llvm::StringRef getRegisterType(mlir::Type type);
  /// An op of `arith` or `math`. Empty, after a message, if it cannot be.
  static std::string
  printScalarOp(mlir::Operation *op,
                const llvm::DenseMap<Value, std::string> &names);

protected:
  explicit KernelPrinter(qexec::KernelOp kernel);
  virtual ~KernelPrinter() = default;

  /// One walk along a row. What needs the result of a reduction or a transform
  /// waits for the next sweep. Stores come after every load of their position.
  struct Sweep {
    llvm::SmallVector<qexec::ReduceOp> listRowReductions() const;

    llvm::SmallVector<qexec::ReduceOp> reductions, runningSums;
    llvm::SmallVector<qexec::HadamardOp> transforms;
    llvm::SmallVector<qexec::StoreOp> stores;
    llvm::SmallVector<qexec::AccumulateOp> accumulations;
    llvm::SmallVector<Value> needs;
  };

  /// Takes each sum of exp(x - max(x)) in the sweep that finds the maximum, as
  /// one of `runningSums`. Tells whether there is any.
  bool foldSoftmaxSums();
  /// From now on the kernel's positions form rows of this length.
  void foldInto(int64_t length);

  std::string printParameters() const;
  /// Prints a function around `body`.
  mlir::FailureOr<KernelSource> printFunction(const llvm::Twine &header,
                                              KernelSource launch,
                                              llvm::function_ref<void()> body);
  /// Likewise, leaving registers for `blocksAtOnce`.
  mlir::FailureOr<KernelSource>
  printCudaKernel(KernelSource launch, int64_t blocksAtOnce,
                  llvm::function_ref<void()> body);
  /// Likewise, with a loop over `block`.
  mlir::FailureOr<KernelSource> printCpuKernel(int64_t blocks, int64_t elements,
                                               llvm::function_ref<void()> body);

  template <typename... Args>
  void line(const char *format, Args &&...args) {
    text.append(2 * depth, ' ');
    text += llvm::formatv(format, std::forward<Args>(args)...).str() + "\n";
  }
  /// Prints `header { body }`. What the body defines is forgotten after it.
  void nest(const llvm::Twine &header, llvm::function_ref<void()> body);

  /// Defines those of the values that `roots` need which are `wanted` and not
  /// yet defined. Reductions must have been defined by the emitter.
  void define(llvm::ArrayRef<Value> roots,
              llvm::function_ref<bool(Value)> wanted);
  void defineAll(llvm::ArrayRef<Value> roots) {
    define(roots, [](Value) { return true; });
  }
  /// Defines all that is the same along the row and can be known by now.
  void defineRowValues(llvm::ArrayRef<Value> roots) {
    define(roots, [&](Value value) { return !usesColumn.contains(value); });
  }
  void defineAs(Value value, llvm::StringRef expression);
  /// The ops that `roots` need, in order, as far back as defined values,
  /// reductions and transforms.
  llvm::SmallVector<mlir::Operation *>
  findNeeded(llvm::ArrayRef<Value> roots) const;
  /// The count of the first rows, if nothing that it stores for the others
  /// matters. Otherwise null.
  Value findLiveRows();
  /// Loads what a row's own results may overwrite, before any thread can store
  /// them.
  void defineRowLoads();
  void printStores(llvm::ArrayRef<qexec::StoreOp> stores);
  std::string printTarget(qexec::StoreOp op) const;
  /// For the store of one piece of a result.
  IndexExpr getTarget(qexec::StoreOp op) const;
  static llvm::SmallVector<Value>
  getValues(llvm::ArrayRef<qexec::StoreOp> stores);

  virtual std::string printLoad(qexec::LoadOp op);
  /// The transform that it loads from, or null.
  static qexec::HadamardOp getTransform(qexec::LoadOp op) {
    return op.getMemref().getDefiningOp<qexec::HadamardOp>();
  }
  /// A transformed row may be held in a wider type than its own.
  virtual mlir::Type getHeldElement(Value memref) const;
  virtual std::string printAddress(qexec::LoadOp op) const;
  std::string roundLoaded(qexec::LoadOp op, std::string element) const;

  std::string getName(Value value) const;
  virtual std::string getDeclaration(Value memref) const;
  static mlir::Type getElement(Value memref);
  static std::string printRounding(llvm::StringRef expression, mlir::Type type);
  static llvm::StringRef getCombiner(qexec::ReduceOp op);
  static std::string getIdentity(qexec::ReduceOp op);

  /// An indexed op's position. Variables are numbered as in `variables`; the
  /// column can be given.
  template <typename OpT>
  IndexExpr getPosition(OpT op,
                        const std::optional<IndexExpr> &column = {}) const {
    return getPosition(op.getMap(), op.getIndices(), column);
  }
  std::string printPosition(const IndexExpr &position) const;

  qexec::KernelOp kernel;
  int64_t rows, columns, chunk;
  std::vector<Sweep> sweeps;
  llvm::SmallVector<qexec::ReduceOp> rowReductions, columnReductions;
  llvm::SmallVector<qexec::HadamardOp> transforms;
  llvm::SmallVector<qexec::StoreOp> rowStores, columnStores;
  llvm::SmallVector<qexec::AccumulateOp> accumulations;
  llvm::DenseSet<Value> usesColumn;
  /// For each running sum.
  llvm::DenseMap<mlir::Operation *, qexec::ReduceOp> maxima;
  /// What an earlier sweep has left in registers, and where.
  llvm::DenseMap<Value, std::string> heldValues;
  /// How many sweeps must have run before a value is known.
  llvm::DenseMap<Value, size_t> sweepsNeeded;
  /// The kernel's three positions, then clamped data.
  llvm::SmallVector<Value> variables;
  std::string text;
  bool hasFailed = false;

private:
  void countSweepsNeeded();
  void planSweeps();
  /// Has the first sweep that can, from `earliest` on, compute `needs`.
  Sweep &addToSweep(mlir::ValueRange needs, size_t earliest = 0);
  IndexExpr getPosition(mlir::AffineMap map, mlir::ValueRange indices,
                        const std::optional<IndexExpr> &column) const;
  std::string printExpression(mlir::Operation *op);
  std::optional<std::string> printPositionTest(mlir::Operation *op);

  llvm::DenseMap<Value, std::string> names;
  llvm::DenseSet<Value> defined;
  size_t depth = 0;
};

mlir::FailureOr<KernelSource> emitCpuKernel(qexec::KernelOp kernel);
mlir::FailureOr<KernelSource> emitCudaKernel(qexec::KernelOp kernel);
/// None unless it has long transforms, and is for sm_90.
std::optional<mlir::FailureOr<KernelSource>>
emitWarpGroupKernel(qexec::KernelOp kernel);
mlir::FailureOr<KernelSource> emitDecodeKernel(qexec::DecodeOp op,
                                               Backend backend);

} // namespace quipc

#endif // QUIPC_LIB_CODEGEN_KERNELPRINTER_H
