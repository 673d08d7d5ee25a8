#ifndef QUIP_ALIGNMENT_OPS_TD
#define QUIP_ALIGNMENT_OPS_TD

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Quip_SumAlignmentsOp : Quip_Op<"sum_alignments", [Pure, AllTypesMatch<["scores", "result"]>, Quip_Library<>]> {
  let summary = "The table of a CTC loss, for scores of [batch, frames, places]";
  let description = [{
    An alignment is at one of the first two places in the first frame. With each
    frame it stays, or goes on by one place, or by two if `may_skip`, which is
    [batch, places], holds where it arrives. The result is the log-sum-exp, over
    the alignments that reach a frame and a place, of their scores before that
    frame. It has no derivative.
  }];
  let arguments = (ins Quip_WideFloatTensor:$scores, Quip_BoolTensor:$may_skip);
  let results = (outs Quip_WideFloatTensor:$result);
  let assemblyFormat = "$scores `,` $may_skip attr-dict `:` type($scores) `,` type($may_skip)";
  let hasVerifier = 1;
}

#endif // QUIP_ALIGNMENT_OPS_TD
