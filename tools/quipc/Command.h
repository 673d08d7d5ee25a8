//===- Command.h - One of quipc's commands ----------------------*- C++ -*-===//

#ifndef QUIPC_TOOLS_QUIPC_COMMAND_H
#define QUIPC_TOOLS_QUIPC_COMMAND_H

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/LogicalResult.h"

namespace quipc {

struct Command {
  /// A flag of one command.
  template <typename Base>
  struct Flag : Base {
    template <typename... Modifiers>
    Flag(Command *command, llvm::StringRef name, llvm::StringRef help,
         const Modifiers &...modifiers)
        : Base(name, llvm::cl::desc(help), llvm::cl::sub(command->self),
               llvm::cl::cat(getCategory()), modifiers...) {}
  };
  template <typename T>
  using Option = Flag<llvm::cl::opt<T>>;
  template <typename T>
  using List = Flag<llvm::cl::list<T>>;

  Command(llvm::StringRef name, llvm::StringRef help) : self(name, help) {}
  virtual ~Command() = default;

  /// Prints its own errors.
  virtual llvm::LogicalResult run() = 0;

  /// Tells quipc's flags from those that LLVM's libraries register.
  static llvm::cl::OptionCategory &getCategory() {
    static llvm::cl::OptionCategory category("Options");
    return category;
  }

  llvm::cl::SubCommand self;
};

std::unique_ptr<Command> createCardsCommand();
std::unique_ptr<Command> createCompileCommand();
std::unique_ptr<Command> createInspectCommand();
std::unique_ptr<Command> createOpsCommand();

/// The folder that holds this program's bin/.
std::string findInstallation();

/// "-" is standard output. An existing file is replaced only by a whole new
/// one.
inline llvm::Error writeOutput(llvm::StringRef path, llvm::StringRef contents) {
  return llvm::writeToOutput(path, [&](llvm::raw_ostream &out) {
    out << contents;
    return llvm::Error::success();
  });
}

} // namespace quipc

#endif // QUIPC_TOOLS_QUIPC_COMMAND_H
