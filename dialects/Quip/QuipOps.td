#ifndef QUIP_OPS_TD
#define QUIP_OPS_TD

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

//===----------------------------------------------------------------------===//
// State and programs
//===----------------------------------------------------------------------===//

def Quip_StateOp : Quip_Op<"state", [Symbol, HasParent<"::mlir::ModuleOp">]> {
  let summary = "A tensor that outlives a function";
  let description = [{
    `label` is the name that users know; it defaults to the symbol. With `copies`
    there is one such tensor per micro-batch, back to back, and a function that
    runs per micro-batch sees its own. With `slab` the tensor is the part of that
    other state that starts at element `start`. `segment` and `offset` are its
    place in memory.

    A state that is written has a `device` once the step is partitioned, and
    `number` is its place among the states before that. With `channel` it is one
    end of a link between devices: a write sends the value and a read receives
    it, in the function's part number `phase`.

    - An input belongs to the functions of its `variant`. A `shared` one has no
      rows, and every micro-batch sees it whole.
    - A parameter that is `outside` is not the model's, and only wants its
      gradient, which is neither clipped nor counted in the norm. A `replica_of`
      one on an earlier device must stay equal to that. With `member_names` it is
      several of the module's, joined along dimension 0, with `member_rows` each.
    - Optimizer state has its parameter's label, and the rule's name for it as its
      `slot`. With `scalars` it is one number for each of the module's parameters.
    - The hyperparameters have a row for each group, named `columns`, and
      `initial` values.
    - An index fault has the valid `index_range`, and the `index_input` that its
      positions refer to.
    - A function works on a `copy_of` a module buffer, and an applied step copies
      that back if it `commits_to` the buffer.
    - The runtime puts the process's rank into the state that `holds_rank`.
    - With `whole` it is this rank's flat shard of a tensor of that type, which begins
      at element `whole_start` of all ranks' shards. A state that `stays_whole` is
      never sharded. One that `sums_into` a sharded gradient is this rank's whole term.
    - A frozen tensor, a master weight or optimizer state may lie `on_host`.
      Kernels reach it there, unless it is `staged`, and copied in for its uses.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, Quip_Role:$role,
                       TypeAttrOf<Quip_Tensor>:$type, OptionalAttr<StrAttr>:$label,
                       DefaultValuedOptionalAttr<SI64Attr, "1">:$copies,
                       OptionalAttr<FlatSymbolRefAttr>:$slab,
                       DefaultValuedOptionalAttr<SI64Attr, "0">:$start,
                       OptionalAttr<SI64Attr>:$segment, OptionalAttr<SI64Attr>:$offset,
                       OptionalAttr<SI64Attr>:$device, OptionalAttr<SI64Attr>:$number,
                       OptionalAttr<SI64Attr>:$channel, OptionalAttr<SI64Attr>:$phase,
                       DefaultValuedOptionalAttr<StrAttr, "\"\"">:$variant, UnitAttr:$shared,
                       UnitAttr:$outside, OptionalAttr<FlatSymbolRefAttr>:$replica_of,
                       OptionalAttr<StrArrayAttr>:$member_names, OptionalAttr<DenseI64ArrayAttr>:$member_rows,
                       OptionalAttr<StrAttr>:$slot, UnitAttr:$scalars,
                       OptionalAttr<StrArrayAttr>:$columns, OptionalAttr<DenseF64ArrayAttr>:$initial,
                       OptionalAttr<ConfinedAttr<DenseI64ArrayAttr, [DenseArrayCount<2>]>>:$index_range,
                       OptionalAttr<FlatSymbolRefAttr>:$index_input,
                       OptionalAttr<FlatSymbolRefAttr>:$copy_of, OptionalAttr<FlatSymbolRefAttr>:$commits_to,
                       OptionalAttr<TypeAttrOf<Quip_Tensor>>:$whole,
                       DefaultValuedOptionalAttr<SI64Attr, "0">:$whole_start, UnitAttr:$stays_whole,
                       OptionalAttr<FlatSymbolRefAttr>:$sums_into,
                       UnitAttr:$holds_rank, UnitAttr:$on_host, UnitAttr:$staged);
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "Role":$role, "::mlir::RankedTensorType":$type)>];
  let assemblyFormat = "$sym_name $role attr-dict `:` $type";
  let extraClassDeclaration = [{
    ::llvm::StringRef getDisplayName() { return getLabel().value_or(getSymName()); }
    ::mlir::RankedTensorType getWholeType() { return getWhole().value_or(getType()); }
  }];
}

def Quip_ReadOp : Quip_Op<"read", [Pure, Quip_HasDimensionRule, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "The value that a state had when the function began";
  let description = [{
    With `phase` it receives from another device. The ops that follow belong to
    that phase of the function, and no pass may move one to another.
  }];
  let arguments = (ins FlatSymbolRefAttr:$state, OptionalAttr<SI64Attr>:$phase);
  let results = (outs Quip_Tensor:$result);
  let builders = [OpBuilder<(ins "::mlir::Type":$type, "::llvm::StringRef":$state), [{
    build($_builder, $_state, type, state, ::mlir::IntegerAttr());
  }]>];
  let assemblyFormat = "$state attr-dict `:` type($result)";
}

def Quip_WriteOp : Quip_Op<"write", [DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "The value that a state will have when the function ends";
  let description = [{
    With `combine`, the state gets that reduction of the values of all
    micro-batches. `quip-lower-accumulation` removes it.
  }];
  let arguments = (ins FlatSymbolRefAttr:$state, Quip_Tensor:$value, OptionalAttr<Quip_ReduceKind>:$combine);
  let assemblyFormat = "$state `,` $value (`combine` $combine^)? attr-dict `:` type($value)";
}

def Quip_ProgramOp : Quip_Op<"program", [HasParent<"::mlir::ModuleOp">,
                                         DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "An entry point: functions that run in order, as one graph";
  let description = [{
    A function marked `quip.per_micro_batch` runs once for each micro-batch.
    `qexec-expand-programs` removes this op.
  }];
  let arguments = (ins StrAttr:$name, FlatSymbolRefArrayAttr:$functions);
  let assemblyFormat = "$name $functions attr-dict";
}

//===----------------------------------------------------------------------===//
// Devices and ranks
//===----------------------------------------------------------------------===//

def Quip_TransferOp : Quip_Op<"transfer", [Pure, Quip_HasDimensionRule, SameOperandsAndResultType]> {
  let summary = "Its input, computed by stage `from`, as stage `to` has it";
  let description = [{
    Forward values go to later stages, and gradients to earlier ones.
    `quip-split-devices` turns it into a channel.
  }];
  let arguments = (ins Quip_Tensor:$input, SI64Attr:$from, SI64Attr:$to);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$input `from` $from `to` $to attr-dict `:` type($result)";
  let hasVerifier = 1;
}

class Quip_CollectiveOp<string mnemonic>
    : Quip_Op<mnemonic, [Pure, Quip_Collective, Quip_Library<["getInPlaceOperand"]>, SameOperandsAndResultType]>;

def Quip_AllReduceOp : Quip_CollectiveOp<"all_reduce"> {
  let summary = "Its input, combined with that of all other ranks";
  let arguments = (ins Quip_ReduceKind:$kind, Quip_Tensor:$input);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$kind $input attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Quip_AgreeOp : Quip_CollectiveOp<"agree"> {
  let summary = "The sums of votes over all devices, or NaN on all of them if the run was aborted";
  let arguments = (ins Quip_TensorOf<[F64], "f64">:$input);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

//===----------------------------------------------------------------------===//
// Sources
//===----------------------------------------------------------------------===//

def Quip_ConstantOp : Quip_Op<"constant", [Pure, Quip_HasDimensionRule, ConstantLike, AllTypesMatch<["value", "result"]>]> {
  let summary = "A tensor filled with one number";
  let arguments = (ins ElementsAttr:$value);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$value attr-dict";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Quip_IotaOp : Quip_Op<"iota", [Pure, Quip_HasDimensionRule]> {
  let summary = "Each element's row-major position";
  let results = (outs Quip_IndexTensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Quip_RandomBitsOp : Quip_Op<"random_bits", [Pure, Quip_HasDimensionRule, Quip_SpecialFunction]> {
  let summary = "SplitMix64's outputs for a scalar key, from counter `first` on";
  let arguments = (ins Quip_IndexTensor:$key, SI64Attr:$first);
  let results = (outs Quip_IndexTensor:$result);
  let assemblyFormat = "$key `from` $first attr-dict `:` type($key) `->` type($result)";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Views and other rearrangements
//===----------------------------------------------------------------------===//

class Quip_ViewOp<string mnemonic, dag attributes = (ins), string format = "">
    : Quip_Op<mnemonic, [Pure, Quip_HasDimensionRule, SameOperandsAndResultElementType]> {
  let arguments = !con((ins Quip_Tensor:$input), attributes);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$input " # format # " attr-dict `:` type($input) `->` type($result)";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Quip_ReshapeOp : Quip_ViewOp<"reshape"> {
  let summary = "The same elements in row-major order, in another shape";
}

def Quip_BroadcastOp : Quip_ViewOp<"broadcast"> {
  let summary = "Repeats dimensions of size 1; the rank stays";
}

def Quip_TransposeOp : Quip_ViewOp<"transpose", (ins DenseI64ArrayAttr:$permutation), "$permutation"> {
  let summary = "Result dimension i is input dimension permutation[i]";
}

def Quip_SliceOp : Quip_ViewOp<"slice", (ins SI64Attr:$dim, SI64Attr:$start, SI64Attr:$step),
                               "`dim` $dim `from` $start `step` $step"> {
  let summary = "Evenly spaced positions along one dimension";
}

def Quip_ConcatOp : Quip_Op<"concat", [Pure, Quip_HasDimensionRule, SameOperandsAndResultElementType]> {
  let summary = "Joins tensors along one dimension";
  let description = [{
    With `by_piece` it is a root whose kernel walks over one piece, and stores all.
  }];
  let arguments = (ins Variadic<Quip_Tensor>:$inputs, SI64Attr:$dim, UnitAttr:$by_piece);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$inputs `dim` $dim attr-dict `:` type($inputs) `->` type($result)";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Quip_GatherOp : Quip_Op<"gather", [Pure, Quip_HasDimensionRule, AllElementTypesMatch<["input", "result"]>,
                                       AllShapesMatch<["indices", "result"]>]> {
  let summary = "result[.., i, ..] = input[.., indices[.., i, ..], ..]";
  let description = [{
    The other dimensions agree. Indices are clamped into range, so that memory
    stays safe while `quip.check_index` reports them.
  }];
  let arguments = (ins Quip_Tensor:$input, Quip_IndexTensor:$indices, SI64Attr:$dim);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$input `[` $indices `]` `dim` $dim attr-dict `:` functional-type(operands, results)";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Quip_ScatterAddOp : Quip_Op<"scatter_add", [Pure, Quip_HasDimensionRule, AllTypesMatch<["input", "result"]>,
                                                AllElementTypesMatch<["input", "updates"]>,
                                                AllShapesMatch<["indices", "updates"]>]> {
  let summary = "Adds `updates` to the elements that `quip.gather` would read";
  let arguments = (ins Quip_WideFloatTensor:$input, Quip_IndexTensor:$indices,
                       Quip_WideFloatTensor:$updates, SI64Attr:$dim);
  let results = (outs Quip_WideFloatTensor:$result);
  let assemblyFormat = "$input `[` $indices `]` `,` $updates `dim` $dim attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Quip_CheckIndexOp : Quip_Op<"check_index", [Pure, Quip_HasDimensionRule, SameOperandsAndResultType]> {
  let summary = "Its input, which must lie in [lower, upper) or equal `ignored`";
  let description = [{
    `quip-lower-index-checks` turns it into a fault that the run reports.
  }];
  let arguments = (ins Quip_IndexTensor:$input, SI64Attr:$lower, SI64Attr:$upper,
                       OptionalAttr<SI64Attr>:$ignored);
  let results = (outs Quip_IndexTensor:$result);
  let assemblyFormat = "$input `in` $lower `to` $upper (`or` $ignored^)? attr-dict `:` type($result)";
}

//===----------------------------------------------------------------------===//
// Elementwise ops
//===----------------------------------------------------------------------===//

class Quip_UnaryOp<string mnemonic, string what, Type type = Quip_FloatTensor, list<Trait> traits = []>
    : Quip_Op<mnemonic, traits # [Pure, Elementwise, SameOperandsAndResultType]> {
  let summary = what;
  let arguments = (ins type:$input);
  let results = (outs type:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

class Quip_FunctionOp<string mnemonic, string what>
    : Quip_UnaryOp<mnemonic, what, Quip_FloatTensor, [Quip_SpecialFunction]>;

def Quip_NegOp : Quip_UnaryOp<"neg", "Negation", Quip_Tensor>;
def Quip_AbsOp : Quip_UnaryOp<"abs", "Absolute value", Quip_Tensor>;
def Quip_FloorOp : Quip_UnaryOp<"floor", "Rounds down">;
def Quip_ExpOp : Quip_FunctionOp<"exp", "e to the input">;
def Quip_Expm1Op : Quip_FunctionOp<"expm1", "exp(x) - 1">;
def Quip_LogOp : Quip_FunctionOp<"log", "Natural logarithm">;
def Quip_Log1pOp : Quip_FunctionOp<"log1p", "log(1 + x)">;
def Quip_SqrtOp : Quip_FunctionOp<"sqrt", "Square root">;
def Quip_RsqrtOp : Quip_FunctionOp<"rsqrt", "1 / sqrt(x)">;
def Quip_SinOp : Quip_FunctionOp<"sin", "Sine">;
def Quip_CosOp : Quip_FunctionOp<"cos", "Cosine">;
def Quip_TanhOp : Quip_FunctionOp<"tanh", "Hyperbolic tangent">;
def Quip_SigmoidOp : Quip_FunctionOp<"sigmoid", "1 / (1 + exp(-x))">;
def Quip_ErfOp : Quip_FunctionOp<"erf", "The error function">;
def Quip_StopGradientOp : Quip_UnaryOp<"stop_gradient",
    "Its input, with no derivative; `quip-decompose` removes it">;
def Quip_CopyOp : Quip_UnaryOp<"copy",
    "Its input in memory of its own; `quip-fuse` inserts it", Quip_Tensor>;

class Quip_BinaryOp<string mnemonic, string what, Type type, list<Trait> traits = []>
    : Quip_Op<mnemonic, traits # [Pure, Elementwise, SameOperandsAndResultType]> {
  let summary = what;
  let arguments = (ins type:$lhs, type:$rhs);
  let results = (outs type:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($result)";
}

let hasFolder = 1 in {
  def Quip_AddOp : Quip_BinaryOp<"add", "Sum", Quip_Tensor, [Commutative]>;
  def Quip_SubOp : Quip_BinaryOp<"sub", "Difference", Quip_Tensor>;
  def Quip_MulOp : Quip_BinaryOp<"mul", "Product", Quip_Tensor, [Commutative, Quip_Bilinear]>;
  def Quip_DivOp : Quip_BinaryOp<"div",
      "Quotient; for integers it is rounded towards zero, and x / 0 is 0", Quip_Tensor, [Quip_SpecialFunction]>;
  def Quip_AndOp : Quip_BinaryOp<"and", "Bitwise and", Quip_IntegerTensor, [Commutative]>;
  def Quip_OrOp : Quip_BinaryOp<"or", "Bitwise or", Quip_IntegerTensor, [Commutative]>;
}
def Quip_XorOp : Quip_BinaryOp<"xor", "Bitwise exclusive or", Quip_IntegerTensor, [Commutative]>;
def Quip_PowOp : Quip_BinaryOp<"pow", "lhs to the power rhs", Quip_FloatTensor, [Quip_SpecialFunction]>;
def Quip_Atan2Op : Quip_BinaryOp<"atan2", "The angle of the point (rhs, lhs)", Quip_FloatTensor,
    [Quip_SpecialFunction]>;
def Quip_MaxOp : Quip_BinaryOp<"max", "The larger, or NaN; ties share the gradient", Quip_Tensor, [Commutative]>;
def Quip_MinOp : Quip_BinaryOp<"min", "The smaller, or NaN; ties share the gradient", Quip_Tensor, [Commutative]>;

def Quip_CompareOp : Quip_Op<"compare", [Pure, Elementwise, SameTypeOperands,
    TypesMatchWith<"the result is i1 in the operands' shape", "lhs", "result",
      "::llvm::cast<::mlir::ShapedType>($_self).clone(::mlir::IntegerType::get($_self.getContext(), 1))">]> {
  let summary = "Compares elements";
  let arguments = (ins Quip_Comparison:$comparison, Quip_Tensor:$lhs, Quip_Tensor:$rhs);
  let results = (outs Quip_BoolTensor:$result);
  let assemblyFormat = "$comparison $lhs `,` $rhs attr-dict `:` type($lhs)";
  let hasFolder = 1;
}

def Quip_SelectOp : Quip_Op<"select", [Pure, Elementwise, AllTypesMatch<["on_true", "on_false", "result"]>,
    TypesMatchWith<"the condition is i1 in the result's shape", "result", "condition",
      "::llvm::cast<::mlir::ShapedType>($_self).clone(::mlir::IntegerType::get($_self.getContext(), 1))">]> {
  let summary = "Chooses elements; the other side's value has no effect, NaN included";
  let arguments = (ins Quip_BoolTensor:$condition, Quip_Tensor:$on_true, Quip_Tensor:$on_false);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "operands attr-dict `:` type($result)";
  let hasFolder = 1;
}

def Quip_ConvertOp : Quip_Op<"convert", [Pure, Elementwise]> {
  let summary = "Changes the element type as C does; to i1 means not zero";
  let arguments = (ins Quip_Tensor:$input);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let hasFolder = 1;
}

//===----------------------------------------------------------------------===//
// Reductions and products
//===----------------------------------------------------------------------===//

def Quip_ReduceOp : Quip_Op<"reduce", [Pure, Quip_HasDimensionRule, SameOperandsAndResultElementType]> {
  let summary = "Reduces `dims` to size 1; the rank stays";
  let description = [{
    16-bit floats are widened first. Ties for `max` and `min` share the gradient.
    `mean` tells micro-batching that the divisor grows with the batch;
    `quip-decompose` removes it.
  }];
  let arguments = (ins Quip_ReduceKind:$kind, Quip_Tensor:$input, DenseI64ArrayAttr:$dims);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$kind $input $dims attr-dict `:` type($input) `->` type($result)";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Quip_MatmulOp : Quip_Op<"matmul", [Pure, Quip_Bilinear, AllElementTypesMatch<["lhs", "rhs"]>,
    Quip_Library<["getInPlaceOperand", "sharesOperands", "describe"]>]> {
  let summary = "[batch,] m x k times [batch,] k x n, plus an addend of the result's type";
  let description = [{
    16-bit products accumulate in f32 and round once, to their own type or to f32.
  }];
  let arguments = (ins Quip_FloatTensor:$lhs, Quip_FloatTensor:$rhs, Optional<Quip_FloatTensor>:$addend);
  let results = (outs Quip_FloatTensor:$result);
  let assemblyFormat = "$lhs `,` $rhs (`plus` $addend^)? attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Quip_ConvolutionOp : Quip_Op<"convolution", [Pure, Quip_Bilinear, SameOperandsAndResultElementType,
    Quip_Library<["describe"]>]> {
  let summary = "One tensor of a two-dimensional convolution, from the other two";
  let description = [{
    The input is [batch, height, width, channels], the output likewise, and the
    filter [output channels, height, width, channels / groups]. The operands are
    the two that `kind` does not name, in the order input, filter, output. For
    `input` and `filter` the result is that tensor's gradient, given the output's.
  }];
  let arguments = (ins Quip_ConvolutionKind:$kind, Quip_FloatTensor:$lhs, Quip_FloatTensor:$rhs,
                       DenseI64ArrayAttr:$stride, DenseI64ArrayAttr:$padding,
                       DenseI64ArrayAttr:$dilation, SI64Attr:$groups);
  let results = (outs Quip_FloatTensor:$result);
  let assemblyFormat = "$kind $lhs `,` $rhs attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = [{
    /// The input, the filter and the output.
    std::array<::mlir::Value, 3> getTensors();
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Composites, which `quip-decompose` removes after differentiation
//===----------------------------------------------------------------------===//

class Quip_RowOp<string mnemonic, string what, dag attributes = (ins)>
    : Quip_Op<mnemonic, [Pure, Quip_HasDimensionRule, SameOperandsAndResultType]> {
  let summary = what # " along the last dimension";
  let arguments = !con((ins Quip_WideFloatTensor:$input), attributes);
  let results = (outs Quip_WideFloatTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Quip_SoftmaxOp : Quip_RowOp<"softmax", "Softmax">;
def Quip_LogSoftmaxOp : Quip_RowOp<"log_softmax", "Log-softmax">;
def Quip_NormalizeOp : Quip_RowOp<"normalize", "(x - mean) / sqrt(variance + epsilon)",
                                  (ins F64Attr:$epsilon)>;

def Quip_CrossEntropyOp : Quip_Op<"cross_entropy", [Pure, Quip_HasDimensionRule, AllElementTypesMatch<["logits", "result"]>,
                                                    AllShapesMatch<["labels", "result"]>]> {
  let summary = "-log_softmax(logits)[row, labels[row]] for each row";
  let description = [{
    A row whose label is out of range has a meaningless result, to be selected away.
  }];
  let arguments = (ins Quip_WideFloatTensor:$logits, Quip_IndexTensor:$labels);
  let results = (outs Quip_WideFloatTensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Quip_CumsumOp : Quip_Op<"cumsum", [Pure, Quip_HasDimensionRule, SameOperandsAndResultType]> {
  let summary = "Running sums of i64, f32 or f64 along the last dimension";
  let arguments = (ins Quip_TensorOf<[I64, F32, F64], "i64, f32 or f64">:$input);
  let results = (outs Quip_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Quip_CustomGradientOp : Quip_Op<"custom_gradient", [Pure, Quip_HasDimensionRule, IsolatedFromAbove, SingleBlock,
    AttrSizedOperandSegments, AllTypesMatch<["value", "result"]>]> {
  let summary = "`value`, with a derivative that the user wrote";
  let description = [{
    The body takes the result's gradient and then `saved`, and yields a gradient
    for each of `inputs`. None flows to `value` or `saved`.
  }];
  let arguments = (ins Quip_FloatTensor:$value, Variadic<Quip_FloatTensor>:$inputs, Variadic<Quip_Tensor>:$saved);
  let results = (outs Quip_FloatTensor:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $value `of` `(` $inputs `)` `saving` `(` $saved `)` attr-dict-with-keyword
    `:` functional-type(operands, results) $bodyRegion
  }];
  let hasRegionVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Dropout and attention
//===----------------------------------------------------------------------===//

def Quip_DropoutOp : Quip_Op<"dropout", [Pure, Quip_HasDimensionRule, SameOperandsAndResultType]> {
  let summary = "Zeroes elements with `probability`, and scales up the others";
  let description = [{
    `stream` tells this op's masks from those of the function's other ops. If all
    micro-batches and ranks must agree on them, `key` is the state with their key.

    With `adds_noise` it drops nothing, but adds noise that is uniform from
    -probability up to probability. So whatever turns dropout off, or keys its
    masks, does the same for every other draw. `quip-lower-dropout` removes it.
  }];
  let arguments = (ins Quip_FloatTensor:$input, F64Attr:$probability, SI64Attr:$stream,
                       UnitAttr:$adds_noise, OptionalAttr<FlatSymbolRefAttr>:$key);
  let results = (outs Quip_FloatTensor:$result);
  let builders = [OpBuilder<(ins "::mlir::Value":$input, "::llvm::APFloat":$probability, "int64_t":$stream), [{
    build($_builder, $_state, input, probability, stream, false, ::mlir::FlatSymbolRefAttr());
  }]>];
  let assemblyFormat = "$input attr-dict `:` type($result)";
  let hasVerifier = 1;
}

class Quip_AttentionBase<string mnemonic, list<Trait> traits>
    : Quip_Op<mnemonic, traits # [Pure, IsolatedFromAbove, AttrSizedOperandSegments,
                                  AllElementTypesMatch<["query", "key", "value"]>]> {
  dag sharedAttributes = (ins F64Attr:$scale, UnitAttr:$causal,
                              OptionalAttr<ConfinedAttr<DenseI64ArrayAttr, [DenseArrayCount<2>]>>:$window,
                              DefaultValuedOptionalAttr<F64Attr, "0.0">:$dropout);
  let regions = (region MaxSizedRegion<1>:$change);
  let hasRegionVerifier = 1;
}

def Quip_AttentionOp : Quip_AttentionBase<"attention", [Quip_HasDimensionRule,
    AllElementTypesMatch<["query", "result"]>]> {
  let summary = "Scaled dot-product attention on [batch, length, heads, size] tensors";
  let description = [{
    Key and value may have fewer heads than the query. The region, if there is
    one, masks or changes each scaled score before the softmax. It holds
    elementwise ops on tensors of rank 0: the score, in at least f32, and the
    element of each of `terms`, which are [batch, heads, queries, keys]. A key
    whose score becomes -inf is hidden, and only the terms may decide that.

    With `causal`, query i also sees no key after i, and with `window` only those
    from i + window[0] to i + window[1]. A `sink`, [batch, heads, queries], is the
    score of one more key, whose value is zero. A query that sees nothing gives
    zeros, or NaN with `blind_is_nan`. `quip-select-attention` removes this op.
  }];
  let arguments = !con((ins Quip_FloatTensor:$query, Quip_FloatTensor:$key, Quip_FloatTensor:$value,
                            Variadic<Quip_Tensor>:$terms, Optional<Quip_WideFloatTensor>:$sink),
                       sharedAttributes,
                       (ins UnitAttr:$blind_is_nan, DefaultValuedOptionalAttr<SI64Attr, "0">:$stream));
  let results = (outs Quip_FloatTensor:$result);
  let builders = [OpBuilder<(ins "::mlir::Value":$query, "::mlir::Value":$key, "::mlir::Value":$value,
                                 "double":$scale, "double":$dropout, "int64_t":$stream)>];
  let assemblyFormat = [{
    $query `,` $key `,` $value oilist(`with` $terms | `sink` $sink) attr-dict `:` functional-type(operands, results)
    ($change^)?
  }];
}

class Quip_FusedAttentionBase<string mnemonic, dag ownOperands, dag ownAttributes>
    : Quip_AttentionBase<mnemonic, [Quip_Library<["getProfileKind", "describe"]>]> {
  let arguments = !con((ins Quip_HalfTensor:$query, Quip_HalfTensor:$key, Quip_HalfTensor:$value),
                       ownOperands,
                       (ins Variadic<Quip_Tensor>:$terms, Optional<Quip_TensorOf<[I32], "i32">>:$spans,
                            Optional<Quip_IndexTensor>:$seed),
                       sharedAttributes, ownAttributes);
}

def Quip_FusedAttentionOp : Quip_FusedAttentionBase<"fused_attention",
    (ins Optional<Quip_TensorOf<[F32], "f32">>:$sink), (ins UnitAttr:$blind_is_nan)> {
  let summary = "Attention as one library call; also gives each row's log-sum-exp";
  let description = [{
    As `quip.attention`, but a term has size 1 in the dimensions along which it
    does not vary, and what is hidden is known without looking at every score.

    `spans` is [batch or 1, queries + keys, 4]. It gives each query two ranges of
    keys, and then each key two ranges of queries, as first and end. The mask is
    open throughout the first range, the run. The second, the rest, covers all
    else that may be visible. With `spans`, `causal` and `window` only estimate
    the work.

    The region's last argument may be true for a score in a run, and then spares
    it the mask. A query that sees nothing has +inf in `stats`.
  }];
  let results = (outs Quip_HalfTensor:$output, Quip_WideFloatTensor:$stats);
  let assemblyFormat = [{
    $query `,` $key `,` $value oilist(`sink` $sink | `with` $terms | `spans` $spans | `seed` $seed) attr-dict
    `:` functional-type(operands, results) ($change^)?
  }];
}

def Quip_FusedAttentionBackwardOp : Quip_FusedAttentionBase<"fused_attention_backward",
    (ins Quip_HalfTensor:$output, Quip_WideFloatTensor:$stats, Quip_HalfTensor:$grad_output),
    (ins UnitAttr:$of_term)> {
  let summary = "The gradients of `quip.fused_attention`";
  let description = [{
    Those of the query, the key and the value, or one result that has the heads
    of all three side by side. The region yields the changed score, and its
    derivative by the score.

    With `of_term` it yields the derivative by a term instead, and the result is
    that term's gradient: f32 [parts, heads, queries, keys], where each part sums
    equally many consecutive batches.
  }];
  let results = (outs Variadic<Quip_FloatTensor>:$gradients);
  let assemblyFormat = [{
    $query `,` $key `,` $value `,` $output `,` $stats `,` $grad_output
    oilist(`with` $terms | `spans` $spans | `seed` $seed) attr-dict `:` functional-type(operands, results) ($change^)?
  }];
}

//===----------------------------------------------------------------------===//
// Fusions
//===----------------------------------------------------------------------===//

def Quip_FusionOp : Quip_Op<"fusion", [Pure, Quip_HasDimensionRule, IsolatedFromAbove, SingleBlock]> {
  let summary = "Ops that run as one kernel over `rows` x `columns` elements";
  let description = [{
    Each result has a level: it is computed per element, per row, or per column
    of each `chunk` rows. Operands are whole tensors in memory.
    `convert-quip-to-qexec` turns it into a kernel.
  }];
  let arguments = (ins Variadic<Quip_Tensor>:$inputs, SI64Attr:$rows, SI64Attr:$columns,
                       SI64Attr:$chunk, TypedArrayAttrBase<Quip_Level, "levels">:$levels);
  let results = (outs Variadic<Quip_Tensor>:$results);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    `(` $inputs `)` `rows` $rows `columns` $columns `chunk` $chunk custom<Levels>($levels)
    attr-dict-with-keyword `:` functional-type($inputs, $results) $bodyRegion
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    Level getLevel(unsigned result) {
      return ::llvm::cast<LevelAttr>(getLevels()[result]).getValue();
    }
  }];
}

def Quip_YieldOp : Quip_Op<"yield", [Pure, Terminator,
    ParentOneOf<["AttentionOp", "FusedAttentionOp", "FusedAttentionBackwardOp", "CustomGradientOp", "FusionOp"]>]> {
  let summary = "A body's results";
  let arguments = (ins Variadic<Quip_Tensor>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
}

#endif // QUIP_OPS_TD
