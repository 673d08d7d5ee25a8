//===- Ops.cpp - quipc ops ------------------------------------------------===//

#include "Command.h"
#include "quipc/Import/Import.h"

using namespace quipc;

namespace {
struct OpsCommand : Command {
  OpsCommand() : Command("ops", "List the ATen ops that have an import rule") {}

  llvm::LogicalResult run() override {
    printImportedOps(llvm::outs());
    return llvm::success();
  }
};
} // namespace

std::unique_ptr<Command> quipc::createOpsCommand() {
  return std::make_unique<OpsCommand>();
}
