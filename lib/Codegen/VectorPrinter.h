//===- VectorPrinter.h - Scalar code for adjacent columns -------*- C++ -*-===//

#ifndef QUIPC_LIB_CODEGEN_VECTORPRINTER_H
#define QUIPC_LIB_CODEGEN_VECTORPRINTER_H

#include "KernelPrinter.h"

namespace quipc {

/// What the emitters for CUDA share. A thread takes `lanes` columns from
/// `first` on, and moves them as one vector where it can.
class VectorPrinter : protected KernelPrinter {
protected:
  using KernelPrinter::KernelPrinter;

  /// Finds what the lanes of a vector have in common.
  void useLanes(int64_t count);

  enum class Stride : uint8_t { None, Adjacent, Even, Odd, Other };

  /// How a position moves from lane to lane. Adjacent ones are aligned too,
  /// and even or odd ones are those of two aligned vectors.
  template <typename OpT>
  Stride getStride(OpT op, int64_t count) {
    if (llvm::any_of(op.getIndices(), [&](Value index) {
          return index != kernel.getColumn() && variesByLane.contains(index);
        }))
      return Stride::Other;
    unsigned laneNumber = variables.size();
    IndexExpr lane = IndexExpr::variable(laneNumber, count);
    IndexExpr position =
        getPosition(op, IndexExpr::variable(1, columns / count) * count + lane);
    if (!position.uses(laneNumber))
      return Stride::None;
    auto startsVector = [&](const IndexExpr &start) {
      return start.isMultipleOf(count) && !start.uses(laneNumber);
    };
    return startsVector(position - lane)           ? Stride::Adjacent
           : startsVector(position - lane * 2)     ? Stride::Even
           : startsVector(position - lane * 2 - 1) ? Stride::Odd
                                                   : Stride::Other;
  }

  /// Whether each row reads elements of its own.
  bool isStreamed(qexec::LoadOp op) const;
  /// Likewise, as vectors, and from where the row and the column alone say.
  bool isPlainStream(qexec::LoadOp op) const;
  /// Whether each thread reads only those columns of it that it computes.
  bool isReadInPlace(qexec::HadamardOp op) const;

  /// A value for each lane, and where the vector of them goes.
  struct Output {
    Value value;
    mlir::Type element;
    std::string address;
    /// The next output's elements go between its own.
    bool interleaves = false;
    /// What is called with the address and the vector.
    std::string function = "store";
  };

  static int64_t getElementBytes(Value memref);
  std::string getVectorType(mlir::Type element) const;
  /// What one of `vectorLoads` is loaded into.
  std::string getVectorType(Value load);
  /// Those that `roots` need and that are not kept.
  llvm::SmallVector<Value> findVectorLoads(llvm::ArrayRef<Value> roots) const;
  llvm::SmallVector<Output>
  getOutputs(llvm::ArrayRef<qexec::StoreOp> stores) const;

  void unroll(llvm::StringRef variable, int64_t count,
              llvm::function_ref<void()> body);
  void printVectorLoad(Value value, llvm::StringRef target);
  /// Loads each into element `step` of an array with its name and "Kept".
  void keepLoads(llvm::ArrayRef<Value> loads);
  /// Loads the vectors that `needs` reads, runs `printLane`, and stores
  /// vectors.
  void printVectorOps(llvm::ArrayRef<Value> needs,
                      llvm::ArrayRef<Output> outputs,
                      llvm::function_ref<void()> forLane);
  /// Defines what a sweep needs, and adds to its reductions' totals.
  void printLane(const Sweep &sweep);
  /// `totals` follows a reduction's name where a lane's result is.
  void printColumnStores(llvm::StringRef totals);

  int64_t lanes = 1;
  llvm::DenseSet<Value> variesByLane, vectorLoads;
  /// The vectors that have been loaded ahead, and where they are.
  llvm::DenseMap<Value, std::string> keptLoads;

private:
  void classify(mlir::Operation *op);
  std::string getVectorName(Value load) const;
  /// Whether it stores a vector just as that was loaded.
  bool isCopy(const Output &output);
  std::string printLoad(qexec::LoadOp op) override;
};

} // namespace quipc

#endif // QUIPC_LIB_CODEGEN_VECTORPRINTER_H
