#ifndef QUIP_BASE_TD
#define QUIP_BASE_TD

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Quip_Dialect : Dialect {
  let name = "quip";
  let cppNamespace = "::quipc::quip";
  let summary = "A training step as pure, statically shaped tensor SSA";
  let description = [{
    Broadcasts and casts are explicit, so a derivative rule never has to undo an
    implicit one. Every op rounds to its result type, so results do not depend
    on fusion. Tensors have no layout and no zero-size dimension.

    What outlives a function is a `quip.state`. Reads and writes of state act as
    the function's arguments and results.
  }];
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
  let extraClassDeclaration = "void addOwnAttributes();";
}

def Quip_Float : AnyTypeOf<[F16, BF16, F32, F64]>;
def Quip_Integer : AnyTypeOf<[I1, UI8, I8, I16, I32, I64]>;

class Quip_TensorOf<list<Type> elements, string summary>
    : Type<And<[StaticShapeTensorOf<elements>.predicate,
                CPred<"::llvm::cast<::mlir::ShapedType>($_self).getNumElements() > 0">]>,
           "non-empty static tensor of " # summary, "::mlir::RankedTensorType">;

// 8-bit floats are only converted, moved and multiplied: see Fp8Ops.td.
def Quip_Tensor : Quip_TensorOf<[Quip_Float, F8E4M3FN, Quip_Integer], "numbers">;
def Quip_FloatTensor : Quip_TensorOf<[Quip_Float], "floats">;
def Quip_WideFloatTensor : Quip_TensorOf<[F32, F64], "f32 or f64">;
def Quip_HalfTensor : Quip_TensorOf<[F16, BF16], "16-bit floats">;
def Quip_IntegerTensor : Quip_TensorOf<[Quip_Integer], "integers">;
def Quip_BoolTensor : Quip_TensorOf<[I1], "i1">;
def Quip_IndexTensor : Quip_TensorOf<[I64], "i64">;

class Quip_Enum<string name, string summary, list<list<string>> cases>
    : I32EnumAttr<name, summary,
                  !foreach(i, !range(cases), I32EnumAttrCase<cases[i][0], i, cases[i][1]>)> {
  let cppNamespace = "::quipc::quip";
}

def Quip_Role : Quip_Enum<"Role", "what a state tensor is for", [
  ["Parameter", "parameter"], ["Master", "master"], ["WorkingCopy", "working_copy"],
  ["Gradient", "gradient"], ["OptimizerState", "optimizer_state"],
  ["Frozen", "frozen"], ["Buffer", "buffer"],
  ["Input", "input"], ["Hyperparameters", "hyperparameters"],
  ["RandomState", "random_state"], ["Loss", "loss"], ["GradNorm", "grad_norm"],
  ["Skipped", "skipped"], ["IndexFault", "index_fault"], ["Internal", "internal"],
  ["LossScale", "loss_scale"], ["Metric", "metric"]]>;

// Ne holds for NaN; the others do not.
def Quip_Comparison : Quip_Enum<"Comparison", "comparison", [
  ["Eq", "eq"], ["Ne", "ne"], ["Lt", "lt"], ["Le", "le"], ["Gt", "gt"], ["Ge", "ge"]]>;

def Quip_ReduceKind : Quip_Enum<"ReduceKind", "reduction", [
  ["Sum", "sum"], ["Mean", "mean"], ["Max", "max"], ["Min", "min"]]>;

def Quip_Level : Quip_Enum<"Level", "how often a fusion computes a result", [
  ["Element", "element"], ["Row", "row"], ["Column", "column"]]>;

def Quip_ConvolutionKind : Quip_Enum<"ConvolutionKind", "which of a convolution's three tensors is computed", [
  ["Output", "output"], ["Input", "input"], ["Filter", "filter"]]>;

class Quip_Op<string mnemonic, list<Trait> traits = []> : Op<Quip_Dialect, mnemonic, traits>;

#endif // QUIP_BASE_TD
