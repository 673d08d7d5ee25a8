//===- quipc.cpp - The compiler's command line ----------------------------===//

#include "Command.h"
#include "llvm/Support/InitLLVM.h"

using namespace quipc;
namespace cl = llvm::cl;

int main(int argc, char **argv) {
  llvm::InitLLVM llvm(argc, argv);
  // Each command is in the file of its name.
  std::array commands = {createCompileCommand(), createInspectCommand(),
                         createOpsCommand()};
  cl::HideUnrelatedOptions(Command::getCategory());
  for (const auto &command : commands)
    cl::HideUnrelatedOptions(Command::getCategory(), command->self);
  cl::ParseCommandLineOptions(
      argc, argv, "Compiles PyTorch training steps to CUDA graphs\n");
  for (const auto &command : commands)
    if (command->self)
      return succeeded(command->run()) ? EXIT_SUCCESS : EXIT_FAILURE;
  cl::PrintHelpMessage();
  return EXIT_FAILURE;
}
