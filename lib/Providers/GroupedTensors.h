//===- GroupedTensors.h - A grouped product, as kernels see it --*- C++ -*-===//

#ifndef QUIPC_LIB_PROVIDERS_GROUPEDTENSORS_H
#define QUIPC_LIB_PROVIDERS_GROUPEDTENSORS_H

#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/GroupedOps.h"
#include "kernels/GroupedArguments.h"
#include "quipc/Providers/KernelArguments.h"

namespace quipc {

struct GroupedTensors {
  /// Whether `op` is a grouped product, scaled or not.
  static bool takes(mlir::Operation *op);
  explicit GroupedTensors(qexec::CallOp call);

  /// Whether it has 8 or 16 bits, and each row starts and ends on a chunk of 16
  /// bytes.
  bool suitsTensorCores() const;
  /// As many as the worst routing makes.
  int64_t countTiles(int64_t tileRows, int64_t tileColumns) const;
  /// Its inputs are lhs, rhs, the route, and any addend and scales.
  Offer::Launch launch(ExternalKernel kernel) const;
  /// `field` lies in the struct of `arguments`.
  void describe(grouped::Problem &field, KernelArguments &arguments) const;

  Tensor lhs, rhs, route, addend, result, scales, scale;
  grouped::Form form{};
  /// Without its pointers.
  grouped::Problem problem{};

private:
  void describeScaled(qexec::CallOp call);
};

/// C++ that defines the constant `form`.
std::string printForm(grouped::Form form);

} // namespace quipc

#endif // QUIPC_LIB_PROVIDERS_GROUPEDTENSORS_H
