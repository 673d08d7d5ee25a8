//===- Inspect.cpp - quipc inspect ----------------------------------------===//

#include "quipc/Inspect/Inspect.h"
#include "Command.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace llvm;
using namespace quipc;

static LogicalResult fail(const Twine &message) {
  errs() << "error: " << message << "\n";
  return failure();
}

namespace {
struct InspectCommand : Command {
  InspectCommand()
      : Command("inspect", "Show what a compiled step trains and needs") {}

  LogicalResult run() override {
    if (json && html)
      return fail("choose one of --json and --html");
    if (sys::fs::equivalent(artifact, path))
      return fail("-o names the artifact itself");
    auto file = MemoryBuffer::getFile(artifact);
    if (!file)
      return fail("cannot read '" + artifact +
                  "': " + file.getError().message());
    Expected<std::string> report =
        inspect(**file, json   ? ReportFormat::Json
                        : html ? ReportFormat::Html
                               : ReportFormat::Table);
    if (!report)
      return fail("cannot inspect '" + artifact +
                  "': " + toString(report.takeError()));
    if (Error error = writeOutput(path, *report))
      return fail("cannot write " + toString(std::move(error)));
    return success();
  }

  Option<std::string> artifact{this, "", "<model.quip>", cl::Positional,
                               cl::Required};
  Option<std::string> path{this, "o",
                           "The file to write; standard output by default",
                           cl::init("-")};
  Option<bool> json{this, "json", "Write the plan as JSON"};
  Option<bool> html{this, "html",
                    "Write a web page that draws memory over the step"};
};
} // namespace

std::unique_ptr<Command> quipc::createInspectCommand() {
  return std::make_unique<InspectCommand>();
}
