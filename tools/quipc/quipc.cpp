//===- quipc.cpp - The compiler's command line ----------------------------===//

#include "Command.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Path.h"

#include <cstring>
#include <malloc.h>
#include <unistd.h>

using namespace quipc;
namespace cl = llvm::cl;

std::string quipc::findInstallation() {
  using llvm::sys::path::parent_path;
  std::string program = llvm::sys::fs::getMainExecutable("quipc", nullptr);
  return parent_path(parent_path(program)).str();
}

/// Training is a program of its own, which holds nothing of LLVM.
static int runTraining(char **arguments) {
  std::string program = findInstallation() + "/bin/quipc-train";
  execv(program.c_str(), arguments);
  llvm::errs() << "error: cannot run '" << program
               << "': " << std::strerror(errno) << "\n";
  return EXIT_FAILURE;
}

int main(int argc, char **argv) {
  cl::SubCommand train("train", "Train a compiled step on a file of batches");
  cl::SubCommand finetune("finetune",
                          "Fine-tune a model; needs the Python package");
  if (argc > 1 && argv[1] == train.getName())
    return runTraining(argv + 1);
  if (argc > 1 && argv[1] == finetune.getName()) {
    llvm::errs() << "error: quipc finetune comes with the Python package: run "
                    "the quipc command that pip installs\n";
    return EXIT_FAILURE;
  }

  // NVRTC frees all its memory after each kernel. Mapping that anew is slow,
  // and holds up the other threads.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  llvm::InitLLVM llvm(argc, argv);
  // Each command is in the file of its name.
  std::array commands = {createCardsCommand(), createCompileCommand(),
                         createInspectCommand(), createOpsCommand()};
  cl::HideUnrelatedOptions(Command::getCategory());
  for (const auto &command : commands)
    cl::HideUnrelatedOptions(Command::getCategory(), command->self);
  cl::SetVersionPrinter(
      [](llvm::raw_ostream &out) { out << "quipc " QUIPC_VERSION "\n"; });
  cl::ParseCommandLineOptions(
      argc, argv, "Compiles PyTorch training steps to CUDA graphs\n");
  for (const auto &command : commands)
    if (command->self)
      return succeeded(command->run()) ? EXIT_SUCCESS : EXIT_FAILURE;
  cl::PrintHelpMessage();
  return EXIT_FAILURE;
}
