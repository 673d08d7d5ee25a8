//===- BudgetSearch.h - The mildest limits that fit -------------*- C++ -*-===//

#ifndef QUIPC_LIB_PIPELINE_BUDGETSEARCH_H
#define QUIPC_LIB_PIPELINE_BUDGETSEARCH_H

#include "DeviceSearch.h"

namespace quipc {

/// Plans all devices, with one layout of the state for each.
class BudgetSearch {
public:
  BudgetSearch(mlir::ModuleOp prepared, const CompileOptions &options,
               llvm::ArrayRef<StateLayout> layouts)
      : layouts(layouts), prepared(prepared), options(options) {}

  /// From the plain trials, to the best that fit or else the smallest.
  mlir::LogicalResult run();

  Trial &findWorst();

  mlir::LogicalResult planPlainly();

  bool fits() const { return llvm::all_of(trials, std::mem_fn(&Trial::fits)); }

  FittedModule take();

  llvm::SmallVector<StateLayout> layouts;
  llvm::SmallVector<Trial> trials;

private:
  /// From the plain trials, to a set with the limits that a search finds for
  /// the `largest` variants alone. Tells whether that fits.
  mlir::FailureOr<bool> follow(mlir::ModuleOp largest);

  /// The same as `run`, with all variants.
  mlir::LogicalResult search();

  mlir::LogicalResult
  planAll(MemoryLimits limits,
          llvm::function_ref<mlir::FailureOr<Trial>(DeviceSearch &, size_t)>
              planDevice);

  mlir::LogicalResult improve();

  mlir::ModuleOp prepared;
  const CompileOptions &options;
  mlir::OwningOpRef<mlir::ModuleOp> differentiated;
  std::vector<DeviceSearch> searches;
};

} // namespace quipc

#endif // QUIPC_LIB_PIPELINE_BUDGETSEARCH_H
