//===- Memory.h - PyTorch's mutable tensors over pure values ----*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_MEMORY_H
#define QUIPC_LIB_IMPORT_MEMORY_H

#include "dialects/Quip/StridedLayout.h"
#include "dialects/Quip/TensorBuilder.h"

#include <deque>

namespace quipc::importer {

using namespace quip;
using llvm::ArrayRef;
using llvm::FailureOr;
using llvm::LogicalResult;
using llvm::SmallVector;
using llvm::StringRef;
using llvm::Twine;
using mlir::Type;
using mlir::Value;
using Dims = ArrayRef<int64_t>;

/// The memory that a tensor and all its views share.
struct Storage {
  /// The current contents. Null for a state that nothing has read yet.
  Value value;
  /// Counts writes.
  int64_t version = 0;
  StateOp state;
  bool isParameter = false;
  /// Counts storages in the order of their making.
  size_t serial = 0;
  /// The refusal that a write gets, or empty.
  StringRef whyFixed;
};

/// A whole storage, or a view of another tensor.
struct Tensor {
  enum class View : uint8_t { Reshape, Transpose, Slice, Broadcast, Detach };

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  /// Has no elements, and so no value.
  bool isEmpty() const { return !storage; }

  Shape shape;
  Type element;
  Storage *storage = nullptr;
  /// PyTorch's strides, which decide whether `reshape` and `contiguous` copy.
  std::optional<StridedLayout> layout;

  Tensor *base = nullptr;
  View view = View::Reshape;
  /// The permutation, or a slice's dimension, start and step.
  Shape parameters;

  Value cached;
  int64_t cachedVersion = -1;
};

/// Owns one function's tensors. A write through a view rebuilds the storage's
/// value by inverting each view on the way; other views then read it afresh.
class Memory {
public:
  /// Ops must only ever be appended to `block`.
  explicit Memory(mlir::Block &block) : block(block) {}

  Tensor *allocate(Value value);
  Tensor *allocateEmpty(Dims shape, Type element);
  Tensor *bind(StateOp state, bool isParameter);

  Tensor *reshape(Tensor *base, Dims shape);
  Tensor *transpose(Tensor *base, Dims permutation);
  Tensor *slice(Tensor *base, int64_t dim, int64_t start, int64_t size,
                int64_t step = 1);
  Tensor *broadcast(Tensor *base, Dims shape);
  Tensor *detach(Tensor *base);

  Value read(TensorBuilder &b, Tensor *tensor);
  /// `value` has the tensor's type. Fails where PyTorch's result or gradient
  /// cannot be matched.
  llvm::Error write(TensorBuilder &b, Tensor *tensor, Value value,
                    bool gradEnabled);
  /// Gives every mutated buffer its last value. Inputs change only locally.
  void writeBuffers(TensorBuilder &b);

  /// Whether a gradient of `value` would reach a trainable tensor.
  bool carriesGradient(Value value);
  Value stopGradient(TensorBuilder &b, Value value);

  /// A backward that the user wrote is imported where its forward is, but runs
  /// later. So it must not change older tensors, and those that it reads must
  /// not change.
  void beginBackward() { firstOfBackward = storages.size(); }
  void endBackward() { firstOfBackward = 0; }

  /// How many ops the function has so far.
  int64_t countOps() {
    scan();
    return opCount;
  }

private:
  void scan();
  Storage *addStorage();
  Value applyView(TensorBuilder &b, const Tensor &view, Value value);
  Tensor *addView(Tensor *base, Tensor::View view, Dims shape,
                  Dims parameters = {});
  Value undoView(TensorBuilder &b, const Tensor &view, Value value);

  mlir::Block &block;
  std::deque<Storage> storages;
  std::deque<Tensor> tensors;
  /// Complete up to and including `lastScanned`.
  llvm::DenseSet<Value> withGradient;
  mlir::Operation *lastScanned = nullptr;
  int64_t opCount = 0;
  size_t firstOfBackward = 0;
};

Shape invertPermutation(Dims permutation);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_MEMORY_H
