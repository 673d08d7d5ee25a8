//===- Providers.cpp - Who supplies kernels for library ops ---------------===//

#include "quipc/Providers/Providers.h"
#include "mlir/IR/DialectInterface.h"

using namespace mlir;
using namespace quipc;

namespace {
/// Kept by the dialect, so that each context has its own.
struct Factories : DialectInterface::Base<Factories> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(Factories)
  explicit Factories(Dialect *dialect) : Base(dialect) {}

  llvm::StringMap<ProviderFactory> byName;
};
} // namespace

void Providers::addFactory(quip::QuipDialect *dialect, StringRef name,
                           ProviderFactory factory) {
  if (!dialect->getRegisteredInterface<Factories>())
    dialect->addInterface<Factories>();
  dialect->getRegisteredInterface<Factories>()->byName[name] = factory;
}

FailureOr<Providers> Providers::of(Operation *op) {
  op->getContext()->getOrLoadDialect<quip::QuipDialect>();
  auto target = quip::TargetAttr::of(op);
  auto names = llvm::to_vector_of<StringRef>(target.getProviders());
  llvm::append_range(names, target.findCard().getGeneration().providers);
  auto *factories = target.getDialect().getRegisteredInterface<Factories>();
  Providers providers;
  for (StringRef name : names) {
    ProviderFactory create =
        factories ? factories->byName.lookup(name) : nullptr;
    if (!create)
      return op->emitError() << "the provider '" << name << "' is not known";
    providers.byName.try_emplace(name, create(target));
  }
  return providers;
}

std::string Providers::findObstacle(Operation *op) const {
  std::string obstacle = "no provider has a kernel for it";
  for (const auto &[name, provider] : byName) {
    obstacle = provider->findObstacle(op).value_or(obstacle);
    if (obstacle.empty())
      break;
  }
  return obstacle;
}

int64_t Providers::getWorkspaceBytes(quip::LibraryOpInterface op) const {
  int64_t bytes = op.getWorkspaceBytes();
  for (const auto &[name, provider] : byName)
    bytes = std::max(bytes, provider->getWorkspaceBytes(op));
  return bytes;
}

bool Providers::canJoin(Steps steps, SymbolTable &symbols) const {
  return llvm::any_of(byName, [&](const auto &entry) {
    return entry.second->canJoin(steps, symbols);
  });
}
