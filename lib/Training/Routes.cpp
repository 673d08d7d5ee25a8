//===- Routes.cpp - The experts that tokens chose, as results -------------===//

#include "Routes.h"
#include "dialects/Quip/GroupedOps.h"
#include "quipc/Support/Names.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

/// Every step keeps them, and few are verified.
static constexpr int64_t kMostBytes = 64 << 20;

void quipc::reportRoutes(func::FuncOp function, StepEditor &editor) {
  if (dropVariant(function.getName()) == kEvalFunction ||
      kContinues.has(function) || kContinuedBy.has(function) ||
      editor.getRanks() > 1)
    return;
  llvm::MapVector<Value, GroupedMatmulOp> firstUsers;
  int64_t copies = StepEditor::getMicroBatches(function), bytes = 0;
  for (GroupedMatmulOp product : function.getOps<GroupedMatmulOp>())
    if (!product.isCounted() &&
        firstUsers.try_emplace(product.getRoute(), product).second)
      bytes += copies * bytesOf(product.getRoute());
  if (bytes > kMostBytes)
    return;
  for (auto [number, entry] : llvm::enumerate(firstUsers)) {
    auto [route, product] = entry;
    StateOp state = createState(editor.symbols, route.getLoc(), Role::Internal,
                                "quipc.route" + std::to_string(number),
                                typeOf(route), copies);
    state.setSlot(function.getName());
    Inserter(product).write(state, route);
  }
}
