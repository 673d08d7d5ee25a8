#ifndef QUIP_SHARD_OPS_TD
#define QUIP_SHARD_OPS_TD

// A tensor's shards are equally long stretches of its elements in row-major order,
// one for each rank. The last ones may reach past its end.

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Quip_ShardOp<string mnemonic, Type type>
    : Quip_Op<mnemonic, [Pure, AllElementTypesMatch<["input", "result"]>, Quip_Library<>]> {
  let arguments = (ins type:$input);
  let results = (outs type:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let hasVerifier = 1;
}

def Quip_AllGatherOp : Quip_ShardOp<"all_gather", Quip_Tensor> {
  let summary = "The tensor of which the ranks' inputs are the shards";
}

def Quip_ReduceScatterOp : Quip_ShardOp<"reduce_scatter", Quip_WideFloatTensor> {
  let summary = "This rank's shard of the sum of all ranks' inputs, which are flat and as long as all shards";
}

#endif // QUIP_SHARD_OPS_TD
