//===- quipc-opt.cpp - Runs quipc's passes on MLIR text -------------------===//

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "quipc/Passes.h"
#include "quipc/Pipeline/Pipeline.h"

namespace quipc {
#define GEN_PASS_REGISTRATION
#include "quipc/Passes.h.inc"
} // namespace quipc

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  quipc::registerDialects(registry);
  quipc::registerQuipcPasses();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Runs quipc's passes\n", registry));
}
