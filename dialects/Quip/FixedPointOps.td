#ifndef QUIP_FIXED_POINT_OPS_TD
#define QUIP_FIXED_POINT_OPS_TD

// Products of whole numbers, which `quip-lower-fixed-point` makes.

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Quip_Bytes : Quip_TensorOf<[I8], "i8">;
def Quip_Singles : Quip_TensorOf<[F32], "f32">;

def Quip_ByteOp : Quip_Op<"byte", [Pure, Elementwise]> {
  let summary = "One byte of each f32's bits, counted from the lowest";
  let arguments = (ins Quip_Singles:$input, ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<3>]>:$place);
  let results = (outs Quip_Bytes:$result);
  let assemblyFormat = "$place `of` $input attr-dict `:` type($input) `->` type($result)";
}

def Quip_FixedMatmulOp : Quip_Op<"fixed_matmul", [Pure, Quip_Library<["getProfileKind", "describe"]>]> {
  let summary = "m x k whole numbers times the transpose of n x k, moved and scaled";
  let description = [{
        sums[i][j] = Σ (256 × high[i][k] + low[i][k]) × rhs[j][k] + column_offsets[j]
        result[i][j] = sums[i][j] × row_scales[i] + row_offsets[i]

    The bytes count as unsigned, and the sums wrap around in 32 bits. The bits of
    an e4m3 number below 2^-5 count its multiples of 2^-9, so `quip.decode_fp8`
    can make the rhs.
  }];
  let arguments = (ins Quip_Bytes:$high, Quip_Bytes:$low, Quip_TensorOf<[F8E4M3FN], "e4m3">:$rhs,
                       Quip_TensorOf<[I32], "i32">:$column_offsets, Quip_Singles:$row_scales,
                       Quip_Singles:$row_offsets);
  let results = (outs Quip_TensorOf<[BF16], "bf16">:$result);
  let assemblyFormat = [{
    $high `:` $low `,` $rhs `plus` $column_offsets `times` $row_scales `plus` $row_offsets attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

#endif // QUIP_FIXED_POINT_OPS_TD
