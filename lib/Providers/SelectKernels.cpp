//===- SelectKernels.cpp - Turns providers' offers into choices -----------===//

#include "BuiltIn.h"
#include "mlir/IR/Threading.h"
#include "quipc/Analysis/CostModel.h"
#include "quipc/Codegen/Emitters.h"
#include "quipc/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"

namespace quipc {
#define GEN_PASS_DEF_SELECTKERNELSPASS
#include "quipc/Passes.h.inc"
} // namespace quipc

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;

void quipc::registerProviders(DialectRegistry &registry) {
  registerAlignment(registry);
  registerAttention(registry);
  registerBlas(registry);
  registerDnn(registry);
  registerFp8Operands(registry);
  registerGrouped(registry);
  registerHopperGemm(registry);
  registerHopperGrouped(registry);
  registerRecurrence(registry);
  registerSort(registry);
}

std::string quipc::readKernelFile(StringRef name) {
  SmallVector<SourceFile> files = listKernelFiles();
  return llvm::find_if(files,
                       [&](SourceFile file) { return file.name == name; })
      ->text;
}

namespace {
struct Bid : Offer {
  /// Whether every card runs it, untimed. Nothing that is less preferred is
  /// needed then.
  bool isLastResort() const {
    return !isContender && llvm::all_of(launches, [](const Launch &launch) {
      return !launch.kernel.isSpecific;
    });
  }

  StringRef provider;
};

/// The launches of each kernel that is yet to be declared, by its attributes.
using Launches = llvm::MapVector<DictionaryAttr, SmallVector<LaunchOp>>;

/// Changes nothing outside the calls' function.
class Selector {
public:
  Selector(ModuleOp module, const Providers &providers, SymbolTable &symbols,
           Launches &launches)
      : providers(providers), symbols(symbols), launches(launches),
        costs(module), b(module.getLoc(), module.getContext()),
        deterministic(quip::TargetAttr::of(module).getDeterministic()) {}

  LogicalResult select(CallOp call) {
    SmallVector<Operation *> steps = getSteps(call);
    FailureOr<std::vector<Bid>> bids = collectBids(steps);
    if (failed(bids))
      return failure();
    if (steps.size() == 1 && bids->size() == 1 &&
        bids->front().launches.empty()) {
      call.setProvider(bids->front().provider);
      return success();
    }

    b.setLoc(call.getLoc());
    b.setInsertionPoint(call);
    auto choice = ChoiceOp::create(
        b, call.getType(), call.getAfter(),
        llvm::any_of(*bids, std::mem_fn(&Offer::isContender)), bids->size());
    for (auto [bid, alternative] :
         llvm::zip_equal(*bids, choice.getAlternatives())) {
      b.createBlock(&alternative);
      if (failed(build(bid, steps)))
        return failure();
      for (Operation *step : ArrayRef(steps).drop_front(bid.steps))
        if (failed(buildAlone(step)))
          return failure();
    }
    call.replaceAllUsesWith(choice.getToken());
    call.erase();
    return success();
  }

private:
  FailureOr<std::vector<Bid>> collectBids(Steps steps) {
    std::vector<Bid> bids, contenders;
    for (const auto &[name, provider] : providers.byName) {
      FailureOr<std::vector<Offer>> offers = provider->offer(steps, symbols);
      if (failed(offers))
        return failure();
      // A choice by timing may differ from run to run, and the rounding with
      // it.
      for (Offer &offer : *offers)
        if (offer.isContender
                ? !deterministic
                : llvm::none_of(bids, std::mem_fn(&Bid::isLastResort)))
          (offer.isContender ? contenders : bids).push_back({offer, name});
    }
    if (bids.empty())
      return cast<CallOp>(steps.front())
          .getOp()
          .emitOpError("has no kernel: none of the target's providers offers "
                       "one for these operands");
    // The first alternative runs where nothing can be timed.
    llvm::append_range(bids, contenders);
    return bids;
  }

  LogicalResult buildAlone(Operation *step) {
    if (isa<LaunchOp>(step))
      return success(b.clone(*step));
    FailureOr<std::vector<Bid>> bids = collectBids(step);
    if (failed(bids))
      return failure();
    auto portable = llvm::find_if(*bids, std::mem_fn(&Bid::isLastResort));
    return build(portable != bids->end() ? *portable : bids->front(), step);
  }

  LogicalResult build(const Bid &bid, Steps steps) {
    auto call = cast<CallOp>(steps.front());
    b.setLoc(call.getLoc());
    if (bid.launches.empty()) {
      auto plain = cast<CallOp>(b.cloneWithoutRegions(*call));
      IRMapping arguments;
      call.getBodyRegion().cloneInto(&plain.getBodyRegion(), arguments);
      plain.getAfterMutable().clear();
      plain.setProvider(bid.provider);
      return success();
    }
    for (const Offer::Launch &launch : bid.launches) {
      if (!staysWithin(launch, steps.take_front(bid.steps)))
        return call.emitError() << "the provider '" << bid.provider
                                << "' touches memory that its call may not";
      auto op = LaunchOp::create(
          b, call.getType(), launch.kernel.entry, launch.inputs, launch.outputs,
          ValueRange(), launch.arguments,
          launch.isHelper ? WorkAttr() : describe(steps.take_front(bid.steps)));
      launches[describe(launch.kernel)].push_back(op);
    }
    return success();
  }

  /// The arena was planned for the steps' own operands.
  static bool staysWithin(const Offer::Launch &launch, Steps steps) {
    DenseSet<Value> readable, writable;
    for (Operation *step : steps) {
      SmallVector<MemoryEffects::EffectInstance> effects;
      cast<MemoryEffectOpInterface>(step).getEffects(effects);
      for (const MemoryEffects::EffectInstance &effect : effects) {
        readable.insert(effect.getValue());
        if (isa<MemoryEffects::Write>(effect.getEffect()))
          writable.insert(effect.getValue());
      }
    }
    return llvm::all_of(launch.inputs,
                        [&](Value view) { return readable.contains(view); }) &&
           llvm::all_of(launch.outputs,
                        [&](Value view) { return writable.contains(view); });
  }

  WorkAttr describe(Steps steps) {
    quip::LibraryOpInterface first = cast<CallOp>(steps.front()).getOp();
    SmallVector<std::string> names;
    int64_t bytes = 0;
    double flops = 0;
    for (Operation *step : steps) {
      auto call = dyn_cast<CallOp>(step);
      names.push_back(call ? call.getOp().describe()
                           : cast<LaunchOp>(step).getKernel().str());
      bytes += countTraffic(step);
      flops += call ? call.getOp().getArithmetic().flops : 0;
    }
    quip::Arithmetic all = first.getArithmetic();
    all.flops = flops;
    return WorkAttr::get(b.getContext(), first->getName().getStringRef(),
                         first.getProfileKind(), llvm::join(names, " + "),
                         bytes, static_cast<int64_t>(flops), all.element,
                         static_cast<int64_t>(costs.estimate(bytes, all)));
  }

  DictionaryAttr describe(const ExternalKernel &kernel) {
    OpBuilder unplaced(b.getContext());
    OwningOpRef<ExternalKernelOp> op = ExternalKernelOp::create(
        unplaced, b.getUnknownLoc(), kernel.entry, kernel.entry, kernel.source,
        kernel.blocks, kernel.threads, kernel.sharedBytes,
        kernel.residentCluster, kernel.isSpecific, kernel.awaitsProducers,
        kernel.contracts);
    return op.get()->getAttrDictionary();
  }

  const Providers &providers;
  SymbolTable &symbols;
  Launches &launches;
  CostModel costs;
  ImplicitLocOpBuilder b;
  bool deterministic;
};

struct SelectKernelsPass
    : quipc::impl::SelectKernelsPassBase<SelectKernelsPass> {
  void runOnOperation() override {
    if (failed(Providers::of(getOperation())))
      return signalPassFailure();
    SymbolTable symbols(getOperation());
    auto functions = llvm::to_vector(getOperation().getOps<func::FuncOp>());
    std::vector<Launches> launches(functions.size());
    if (failed(failableParallelForEachN(
            &getContext(), 0, functions.size(), [&](size_t number) {
              // A provider may keep what it has worked out, so threads share
              // none.
              FailureOr<Providers> providers = Providers::of(getOperation());
              Selector selector(getOperation(), *providers, symbols,
                                launches[number]);
              for (CallOp call : llvm::make_early_inc_range(
                       functions[number].getOps<CallOp>()))
                if (failed(selector.select(call)))
                  return failure();
              return success();
            })))
      return signalPassFailure();
    declare(launches, symbols);
  }

  /// Equal kernels share one op.
  void declare(ArrayRef<Launches> byFunction, SymbolTable &symbols) {
    OpBuilder b(&getContext());
    DenseMap<DictionaryAttr, StringAttr> names;
    for (const Launches &launches : byFunction) {
      for (const auto &[attributes, ops] : launches) {
        StringAttr &name = names[attributes];
        if (!name)
          name = symbols.insert(
              ExternalKernelOp::create(b, b.getUnknownLoc(), TypeRange(),
                                       ValueRange(), attributes.getValue()));
        for (LaunchOp op : ops)
          op.setKernel(name);
      }
    }
  }
};
} // namespace
