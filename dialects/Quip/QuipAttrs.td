#ifndef QUIP_ATTRS_TD
#define QUIP_ATTRS_TD

// The values of the annotations that Annotations.def lists.

include "dialects/Quip/QuipBase.td"
include "mlir/IR/AttrTypeBase.td"

class Quip_Attr<string name, string keyword> : AttrDef<Quip_Dialect, name> {
  let mnemonic = keyword;
  let assemblyFormat = "`<` struct(params) `>`";
}

class Quip_ListOf<string element> : OptionalArrayRefParameter<element> {
  let printer = [{
    $_printer << '[';
    ::llvm::interleaveComma($_self, $_printer, [&](auto item) { $_printer.printStrippedAttrOrType(item); });
    $_printer << ']';
  }];
  let parser = "parseList<" # element # ">($_parser)";
}

let genSpecializedAttr = 0 in {
  def Quip_Backend : Quip_Enum<"Backend", "what runs a step", [["Cpu", "cpu"], ["Cuda", "cuda"]]>;
  def Quip_Precision : Quip_Enum<"Precision", "the type of the products", [
    ["Fp32", "fp32"], ["Bf16", "bf16"], ["Fp16", "fp16"], ["Fp8", "fp8"]]>;
  def Quip_Accumulation : Quip_Enum<"Accumulation", "how the losses of micro-batches and ranks combine", [
    ["Mean", "mean"], ["Average", "average"], ["Sum", "sum"]]>;
  def Quip_Sharding : Quip_Enum<"Sharding", "what is divided among the ranks, beside all that comes before it", [
    ["None", "none"], ["Optimizer", "optimizer"], ["Gradients", "gradients"], ["Weights", "weights"]]>;
}

let assemblyFormat = "`<` $value `>`" in {
  def Quip_PrecisionAttr : EnumAttr<Quip_Dialect, Quip_Precision, "precision">;
  def Quip_AccumulationAttr : EnumAttr<Quip_Dialect, Quip_Accumulation, "accumulation">;
  def Quip_ShardingAttr : EnumAttr<Quip_Dialect, Quip_Sharding, "sharding">;
}

def Quip_TargetAttr : Quip_Attr<"Target", "target"> {
  let summary = "What a step is planned for";
  let description = [{
    The CPU back end has a card too, so that it runs the same program.
    `providers` are asked for kernels before those that the card lists. With
    `deterministic`, every run must give the same bits.
  }];
  let parameters = (ins StringRefParameter<>:$card,
                        DefaultValuedParameter<"Backend", "Backend::Cuda">:$backend,
                        DefaultValuedParameter<"bool", "false">:$deterministic,
                        Quip_ListOf<"::mlir::StringAttr">:$providers);
  let extraClassDeclaration = [{
    /// That of the nearest module around `op` that has one, or the default.
    static TargetAttr of(::mlir::Operation *op);

    ::quipc::target::Card findCard() const;
  }];
  let genVerifyDecl = 1;
}

def Quip_GroupAttr : Quip_Attr<"Group", "group"> {
  let summary = "Parameters, and the optimizer's numbers and switches for them by name";
  let parameters = (ins Quip_ListOf<"::mlir::FlatSymbolRefAttr">:$parameters, "::mlir::DictionaryAttr":$options);
  let extraClassDeclaration = [{
    /// Absent options are 0, or false.
    double getNumber(::llvm::StringRef name) const;
    bool isSet(::llvm::StringRef name) const;
  }];
}

def Quip_OptimizerAttr : Quip_Attr<"Optimizer", "optimizer"> {
  let summary = "An entry of lib/Optimizers, and its parameter groups";
  let parameters = (ins StringRefParameter<>:$kind, Quip_ListOf<"GroupAttr">:$groups);
}

def Quip_RowsAttr : Quip_Attr<"Rows", "rows"> {
  let summary = "The rows of one rank's batch, and those of a micro-batch";
  let parameters = (ins "int64_t":$rank, "int64_t":$micro_batch);
}

def Quip_ObstacleAttr : Quip_Attr<"Obstacle", "obstacle"> {
  let summary = "Why no provider runs the op at that place in the model";
  let parameters = (ins StringRefParameter<>:$location, StringRefParameter<>:$reason);
}

def Quip_WeightAttr : Quip_Attr<"Weight", "weight"> {
  let summary = "The name of one of the module's tensors, and the matrices that it holds or encodes";
  let parameters = (ins StringRefParameter<>:$name, "::mlir::DenseI64ArrayAttr":$shape);
}

def Quip_StageAttr : Quip_Attr<"Stage", "stage"> {
  let summary = "A stretch of the forward pass: its device, and its modules' paths";
  let parameters = (ins "int64_t":$device, Quip_ListOf<"::mlir::StringAttr">:$modules);
}

def Quip_ChannelAttr : Quip_Attr<"Channel", "channel"> {
  let summary = "A queue between two devices, with room for `slots` messages of `bytes`";
  let parameters = (ins "int64_t":$sender, "int64_t":$receiver, "int64_t":$bytes, "int64_t":$slots);
}

def Quip_TurnAttr : Quip_Attr<"Turn", "turn"> {
  let summary = "One phase of one micro-batch";
  let parameters = (ins "int64_t":$phase, "int64_t":$micro_batch);
}

def Quip_PartAttr : Quip_Attr<"Part", "part"> {
  let summary = "The commands of one call of a function, or of one phase of it";
  let parameters = (ins "int64_t":$first_command, "int64_t":$phase, "int64_t":$micro_batch);
  let extraClassDeclaration = [{
    /// The phase of whatever is not a loss function.
    static constexpr int64_t kNoPhase = -1;
  }];
}

#endif // QUIP_ATTRS_TD
