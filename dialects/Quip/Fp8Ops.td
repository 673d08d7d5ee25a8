#ifndef QUIP_FP8_OPS_TD
#define QUIP_FP8_OPS_TD

// Products of 8-bit floats. Tensor cores need both operands to run along the
// depth in memory, so the ops that make transposed copies are here too. Every
// row of bytes is a multiple of `kFp8Multiple` long.

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Quip_Fp8Tensor : Quip_TensorOf<[F8E4M3FN], "e4m3">;
def Quip_Scales : Quip_TensorOf<[F32], "f32">;
def Quip_Sums : Quip_TensorOf<[BF16, F32], "bf16 or f32">;
def Quip_RowTable : Quip_TensorOf<[I32], "i32">;

class Quip_MarkOp<string mnemonic, dag attributes, string format>
    : Quip_Op<mnemonic, [Pure, Elementwise, SameOperandsAndResultType]> {
  let arguments = !con((ins Quip_TensorOf<[BF16], "bf16">:$input), attributes);
  let results = (outs Quip_FloatTensor:$result);
  let assemblyFormat = format # "$input attr-dict `:` type($result)";
}

def Quip_Fp8OperandOp : Quip_MarkOp<"fp8_operand", (ins UnitAttr:$weight), "(`weight` $weight^)? "> {
  let summary = "Its input; the products that read it will run in FP8";
  let description = [{
    A `weight` gets one scale, and any other operand one for each row.
    `quip-lower-fp8` removes this op.
  }];
}

def Quip_SavedInFp8Op : Quip_MarkOp<"saved_in_fp8", (ins), ""> {
  let summary = "Its input, which a backward product will read from the 8 bits that another layer saves";
  let description = "`quip-lower-fp8` removes this op.";
}

class Quip_Fp8Op<string mnemonic, list<string> overridden = []>
    : Quip_Op<mnemonic, [Pure, Quip_Library<overridden>]> {
  let hasVerifier = 1;
}

class Quip_Fp8ProductOp<string mnemonic, list<string> overridden = []>
    : Quip_Fp8Op<mnemonic, overridden # ["getProfileKind", "describe"]> {
  let results = (outs Quip_Sums:$result);
}

def Quip_ScaledMatmulOp : Quip_Fp8ProductOp<"scaled_matmul", ["getInPlaceOperand"]> {
  let summary = "m x k times the transpose of n x k, times the scales of both, plus an addend";
  let description = [{
    `rhs_scale` is one number. So is `lhs_scales`, or for a bf16 result it may be
    one for each row. The sums are rounded once.
  }];
  let arguments = (ins Quip_Fp8Tensor:$lhs, Quip_Fp8Tensor:$rhs, Quip_Scales:$lhs_scales, Quip_Scales:$rhs_scale,
                       Optional<Quip_Sums>:$addend);
  let assemblyFormat = [{
    $lhs `,` $rhs `times` $lhs_scales `,` $rhs_scale (`plus` $addend^)? attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = "bool scalesRows() { return sizeOf(getLhsScales()) > 1; }";
}

def Quip_ScaledGroupedMatmulOp : Quip_Fp8ProductOp<"scaled_grouped_matmul"> {
  let summary = "Each row of `lhs` times the transpose of its group's matrix, and the scales of both";
  let description = [{
    As a routed `quip.grouped_matmul`. `lhs` and `lhs_scales` may have one pick for
    all, and `rhs_scale` is one number.
  }];
  let arguments = (ins Quip_Fp8Tensor:$lhs, Quip_Fp8Tensor:$rhs, Quip_RowTable:$route, Quip_Scales:$lhs_scales,
                       Quip_Scales:$rhs_scale);
  let assemblyFormat = [{
    $lhs `,` $rhs `by` $route `times` $lhs_scales `,` $rhs_scale attr-dict `:` functional-type(operands, results)
  }];
}

def Quip_ScaledGroupedOuterOp : Quip_Fp8ProductOp<"scaled_grouped_outer", ["getInPlaceOperand"]> {
  let summary = "A `quip.grouped_outer` of the rows in two results of `quip.transpose_routed`, times a scale";
  let arguments = (ins Quip_Fp8Tensor:$lhs, Quip_Fp8Tensor:$rhs, Quip_RowTable:$route, Quip_Scales:$scale,
                       Optional<Quip_Scales>:$addend);
  let assemblyFormat = [{
    $lhs `,` $rhs `by` $route `times` $scale (`plus` $addend^)? attr-dict `:` functional-type(operands, results)
  }];
}

def Quip_TransposeFp8Op : Quip_Fp8Op<"transpose_fp8"> {
  let summary = "A transposed copy of a matrix, or of each of a batch, padded with zeros";
  let description = [{
    Each row is first multiplied by its element of `factors`, which is at most 1.
    That product is in f16.
  }];
  let arguments = (ins Quip_Fp8Tensor:$input, Optional<Quip_Scales>:$factors);
  let results = (outs Quip_Fp8Tensor:$result);
  let builders = [OpBuilder<(ins "::mlir::Value":$input, "::mlir::Value":$factors)>];
  let assemblyFormat = "$input (`times` $factors^)? attr-dict `:` functional-type(operands, results)";
}

def Quip_TransposeRoutedOp : Quip_Fp8Op<"transpose_routed"> {
  let summary = "The same for routed rows, which become columns in the order of their groups";
  let description = [{
    `input` may have one pick for all. Zeros lie between the groups, as
    kernels/Fp8Arguments.h says.
  }];
  let arguments = (ins Quip_Fp8Tensor:$input, Quip_RowTable:$route, Optional<Quip_Scales>:$factors, SI64Attr:$groups);
  let results = (outs Quip_Fp8Tensor:$result);
  let builders = [OpBuilder<(ins "::mlir::Value":$input, "::mlir::Value":$route, "::mlir::Value":$factors,
                                 "int64_t":$groups)>];
  let assemblyFormat = [{
    $input `by` $route `into` $groups (`times` $factors^)? attr-dict `:` functional-type(operands, results)
  }];
}

def Quip_DecodeFp8Op : Quip_Fp8Op<"decode_fp8"> {
  let summary = "A `quip.decode` plus `offset`, over `scale`, in 8 bits";
  let description = [{
    The rows of the encoded matrix may be those of a batch of matrices. With
    `transposed`, each of these is.
  }];
  let arguments = (ins Quip_Scales:$scale, Variadic<Quip_Tensor>:$parts, StrAttr:$codec, DenseF64ArrayAttr:$numbers,
                       UnitAttr:$transposed, DefaultValuedAttr<F64Attr, "0.0">:$offset);
  let results = (outs Quip_Fp8Tensor:$result);
  let assemblyFormat = [{
    (`transposed` $transposed^)? $codec $numbers `(` $parts `)` `over` $scale attr-dict
    `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    /// Those of one matrix, as it is encoded.
    int64_t getRows() { return shapeOf(*this).take_back(2)[getTransposed()]; }
    int64_t getColumns() { return shapeOf(*this).take_back(2)[!getTransposed()]; }
    Encoding getEncoding();
  }];
}

#endif // QUIP_FP8_OPS_TD
