#ifndef QUIP_QUANT_OPS_TD
#define QUIP_QUANT_OPS_TD

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Quip_DecodeOp : Quip_Op<"decode", [Pure, Quip_HasDimensionRule]> {
  let summary = "The frozen matrix that `parts` encode";
  let description = [{
    `codec` names an entry of Codecs.cpp, which says what `parts` and `numbers`
    mean. Each reader decodes the matrix for itself, unless
    `quip-hoist-invariants` has room to keep it.
  }];
  let arguments = (ins Variadic<Quip_Tensor>:$parts, StrAttr:$codec, DenseF64ArrayAttr:$numbers);
  let results = (outs Quip_FloatTensor:$result);
  let assemblyFormat = "$codec $numbers `(` $parts `)` attr-dict `:` functional-type($parts, $result)";
  let hasVerifier = 1;
}

def Quip_HadamardOp : Quip_Op<"hadamard", [Pure, Quip_HasDimensionRule, SameOperandsAndResultType]> {
  let summary = "QuIP#'s orthonormal Hadamard matrix, or its transpose, times each row";
  let description = [{
    A row is the last dimension, and HadamardMatrix.h defines the matrix. Its
    factors are applied in turn, and each may round to the result's type.
  }];
  let arguments = (ins Quip_FloatTensor:$input, UnitAttr:$transposed);
  let results = (outs Quip_FloatTensor:$result);
  let assemblyFormat = "(`transposed` $transposed^)? $input attr-dict `:` type($result)";
  let hasVerifier = 1;
}

#endif // QUIP_QUANT_OPS_TD
