#ifndef QUIP_SORT_OPS_TD
#define QUIP_SORT_OPS_TD

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Quip_ArgsortOp : Quip_Op<"argsort", [Pure, AllShapesMatch<["keys", "result"]>, Quip_Library<>]> {
  let summary = "The positions along the last dimension, in the order of their keys";
  let description = [{
    Equal keys keep their order, and NaN counts as more than infinity.
  }];
  let arguments = (ins Quip_TensorOf<[I64, F32, F64], "i64, f32 or f64">:$keys, UnitAttr:$descending);
  let results = (outs Quip_IndexTensor:$result);
  let builders = [OpBuilder<(ins "::mlir::Value":$keys, "bool":$descending)>];
  let assemblyFormat = "$keys (`descending` $descending^)? attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

#endif // QUIP_SORT_OPS_TD
