//===- Providers.h - Who supplies kernels for library ops -------*- C++ -*-===//
//
// lib/Target lists providers for each card. Planning asks them what they can
// run, how much workspace that takes, and which epilogues they can join. Once
// buffers are placed, `qexec-select-kernels` collects their offers.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_PROVIDERS_PROVIDERS_H
#define QUIPC_PROVIDERS_PROVIDERS_H

#include "dialects/Exec/ExecOps.h"
#include "llvm/ADT/MapVector.h"

namespace quipc {

class Addresses;
namespace fb {
struct OperationUnion;
} // namespace fb

/// A call, and then commands of its epilogue.
using Steps = llvm::ArrayRef<mlir::Operation *>;

/// As `qexec.external_kernel` describes. On the CPU, `entry` has the signature
/// of the artifact's Kernel.
struct ExternalKernel {
  std::string entry, source;
  int64_t blocks, threads, sharedBytes = 0, residentCluster = 0;
  bool isSpecific = false, awaitsProducers = false, contracts = false;
};

/// The code of an ExternalKernel that most steps have, to the letter.
struct StockKernel {
  std::string source;
  bool isSpecific, contracts;
};

/// One way to run a call.
struct Offer {
  struct Launch {
    ExternalKernel kernel;
    /// Views that the steps have, and may write if they are outputs.
    llvm::SmallVector<mlir::Value> inputs, outputs;
    /// Without them the kernel gets a pointer to each input and output.
    qexec::ArgumentsAttr arguments = {};
    /// It only prepares or finishes what another launch does.
    bool isHelper = false;
  };

  /// With none, the runtime makes the call that `Provider::describe` gives.
  std::vector<Launch> launches;
  /// How many of the steps it computes. The others follow it.
  size_t steps = 1;
  /// It runs only where the runtime times it as the fastest.
  bool isContender = false;
};

class Provider {
public:
  explicit Provider(quip::TargetAttr target) : target(target) {}
  virtual ~Provider() = default;

  // These shape the plan, so they must not depend on the target's back end.

  /// For an op that could also be spelled out, such as `quip.attention`: why
  /// this provider cannot run it, or empty. None if it never runs that kind.
  virtual std::optional<std::string> findObstacle(mlir::Operation *op) {
    return std::nullopt;
  }
  /// What its kernels need for `op`, if that may be more than the op says.
  virtual int64_t getWorkspaceBytes(quip::LibraryOpInterface op) { return 0; }
  /// Whether it can run these two or more steps as one kernel.
  virtual bool canJoin(Steps steps, mlir::SymbolTable &symbols) {
    return false;
  }

  /// Its ways to run a call whose buffers are placed. Fails with a message.
  virtual mlir::FailureOr<std::vector<Offer>>
  offer(Steps steps, mlir::SymbolTable &symbols) = 0;
  /// For an offer without launches.
  virtual void describe(qexec::CallOp call, const Addresses &addresses,
                        fb::OperationUnion &operation) {}
  /// The build compiles these few for the default card, which only saves time.
  virtual std::vector<StockKernel> listStockKernels() { return {}; }

protected:
  quip::TargetAttr target;
};

using ProviderFactory = std::unique_ptr<Provider> (*)(quip::TargetAttr);

/// A target's providers, in order of preference. Each pass makes its own, so
/// they may remember what they have worked out.
class Providers {
public:
  /// Fails with a message if one is not registered.
  static mlir::FailureOr<Providers> of(mlir::Operation *op);

  /// Makes `ProviderT` known as `ProviderT::kName`.
  template <typename ProviderT>
  static void add(mlir::DialectRegistry &registry) {
    registry.addExtension(+[](mlir::MLIRContext *, quip::QuipDialect *dialect) {
      addFactory(dialect, ProviderT::kName,
                 [](quip::TargetAttr target) -> std::unique_ptr<Provider> {
                   return std::make_unique<ProviderT>(target);
                 });
    });
  }

  /// Empty if any of them can run `op`.
  std::string findObstacle(mlir::Operation *op) const;
  /// Enough for whichever runs `op`.
  int64_t getWorkspaceBytes(quip::LibraryOpInterface op) const;
  bool canJoin(Steps steps, mlir::SymbolTable &symbols) const;

  llvm::MapVector<llvm::StringRef, std::unique_ptr<Provider>> byName;

private:
  static void addFactory(quip::QuipDialect *dialect, llvm::StringRef name,
                         ProviderFactory factory);
};

/// Adds those of lib/Providers.
void registerProviders(mlir::DialectRegistry &registry);

} // namespace quipc

#endif // QUIPC_PROVIDERS_PROVIDERS_H
