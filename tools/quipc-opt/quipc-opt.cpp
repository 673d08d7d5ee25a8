//===- quipc-opt.cpp - Runs quipc's passes on MLIR text -------------------===//

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "quipc/Pipeline/Pipeline.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  quipc::registerDialects(registry);
  quipc::registerPasses();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Runs quipc's passes\n", registry));
}
