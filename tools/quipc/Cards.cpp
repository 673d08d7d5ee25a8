//===- Cards.cpp - quipc cards --------------------------------------------===//

#include "quipc/Target/Cards.h"
#include "Command.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace quipc;
namespace json = llvm::json;

namespace {
struct CardsCommand : Command {
  CardsCommand() : Command("cards", "List the GPUs that --gpu knows") {}

  llvm::LogicalResult run() override {
    json::Array cards;
    for (const target::Card &card : target::listCards())
      if (asJson)
        cards.push_back(json::Object{{"name", card.name},
                                     {"capability", card.capability},
                                     {"bytes", card.mebibytes << 20}});
      else
        llvm::outs() << llvm::formatv("{0,-14}sm_{1,-4}{2,9:N} MiB\n",
                                      card.name, card.capability,
                                      card.mebibytes);
    if (asJson)
      llvm::outs() << json::Value(std::move(cards)) << "\n";
    return llvm::success();
  }

  Option<bool> asJson{this, "json", "Write JSON"};
};
} // namespace

std::unique_ptr<Command> quipc::createCardsCommand() {
  return std::make_unique<CardsCommand>();
}
