//===- StepEditor.h - Edits a module's states and programs ------*- C++ -*-===//

#ifndef QUIPC_TRANSFORMS_STEPEDITOR_H
#define QUIPC_TRANSFORMS_STEPEDITOR_H

#include "dialects/Quip/TensorBuilder.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/IRMapping.h"

namespace quipc {
namespace quip {
class DecodeOp;
} // namespace quip

/// A TensorBuilder with an insertion point of its own.
class Inserter : private mlir::OpBuilder, public quip::TensorBuilder {
public:
  /// Inserts before `op`, with its location.
  explicit Inserter(mlir::Operation *op)
      : OpBuilder(op), TensorBuilder(*this, op->getLoc()) {}
  Inserter(const Inserter &) = delete;

  static Inserter atEnd(mlir::func::FuncOp function) {
    return Inserter(function.front().getTerminator());
  }

  using TensorBuilder::create;

  /// Clones the ops that compute `value`, as far back as `mapping` does not
  /// reach.
  mlir::Value cloneComputation(mlir::Value value, mlir::IRMapping &mapping);
};

class StepEditor {
public:
  explicit StepEditor(mlir::ModuleOp module)
      : module(module), symbols(module) {}

  /// How often the function that holds `op` runs, if it runs per micro-batch.
  static int64_t getMicroBatches(mlir::Operation *op);
  int64_t getRanks();

  template <typename AccessOp>
  quip::StateOp getState(AccessOp op) {
    return symbols.lookup<quip::StateOp>(op.getStateAttr().getAttr());
  }
  /// The state that `value` reads, or null.
  quip::StateOp getStateRead(mlir::Value value);
  llvm::SmallVector<quip::StateOp> getStates(quip::Role role);
  using FrozenKey = llvm::SmallVector<const void *>;
  /// What is the same for all decodes of one frozen matrix, or else empty.
  FrozenKey identifyFrozen(quip::DecodeOp op);
  /// The frozen tensors whose products run in FP8.
  llvm::SmallVector<quip::StateOp> getFp8Weights();
  quip::StateOp addState(quip::Role role, llvm::StringRef label,
                         mlir::RankedTensorType type);
  /// The one state of this role, which is added if need be.
  quip::StateOp getSingleState(quip::Role role, llvm::ArrayRef<int64_t> shape,
                               mlir::Type element);

  /// The functions that compute a loss.
  llvm::SmallVector<mlir::func::FuncOp> getLossFunctions();
  /// Null if there is none.
  quip::WriteOp getLossWrite(mlir::func::FuncOp function);

  /// The loss and the metrics.
  llvm::SmallVector<quip::WriteOp> getReportWrites(mlir::func::FuncOp function);

  /// Adds an empty function to the end of `program` and of its variants.
  mlir::func::FuncOp appendFunction(llvm::StringRef program,
                                    llvm::StringRef name);
  /// Adds an empty function before `function`, wherever that runs.
  mlir::func::FuncOp prependFunction(mlir::func::FuncOp function,
                                     llvm::StringRef suffix);

  /// The same, after it.
  mlir::func::FuncOp followFunction(mlir::func::FuncOp function,
                                    llvm::StringRef suffix);

  /// An i64 scalar: the rank of the process.
  mlir::Value readRank(quip::TensorBuilder &builder);
  /// An i64 scalar: which micro-batch this is.
  mlir::Value readMicroBatchIndex(quip::TensorBuilder &builder);
  /// An i64 scalar that differs by seed, step and micro-batch.
  mlir::Value buildRandomKey(quip::TensorBuilder &builder);
  /// Random i64s that differ by key, stream and element.
  static mlir::Value buildRandomBits(quip::TensorBuilder &builder,
                                     mlir::Value key, int64_t stream,
                                     llvm::ArrayRef<int64_t> shape);

  mlir::ModuleOp module;
  mlir::SymbolTable symbols;

private:
  mlir::func::FuncOp addFunction(llvm::StringRef name);
  mlir::func::FuncOp addBeside(mlir::func::FuncOp function,
                               llvm::StringRef suffix, bool after);
};

/// The name of a function or a program without its variant.
llvm::StringRef dropVariant(llvm::StringRef name);

/// Removes the ops of `function` whose results nothing needs.
void eraseDeadOps(mlir::func::FuncOp function);

} // namespace quipc

#endif // QUIPC_TRANSFORMS_STEPEDITOR_H
