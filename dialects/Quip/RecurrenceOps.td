#ifndef QUIP_RECURRENCE_OPS_TD
#define QUIP_RECURRENCE_OPS_TD

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Quip_RecurrenceBase<string mnemonic, dag ownOperands, list<Trait> traits>
    : Quip_Op<mnemonic, !listconcat([Pure, AllTypesMatch<["query", "key"]>, AllElementTypesMatch<["key", "value"]>,
                                     Quip_Library<["getProfileKind", "describe"]>], traits)> {
  let arguments = !con(ownOperands,
                       (ins Quip_FloatTensor:$query, Quip_FloatTensor:$key, Quip_FloatTensor:$value,
                            Quip_WideFloatTensor:$decay, Optional<Quip_WideFloatTensor>:$rate));
  let extraClassDeclaration = [{
    RecurrenceOperands getNamedOperands() { return {getQuery(), getKey(), getValue(), getDecay(), getRate()}; }
  }];
  let hasVerifier = 1;
}

def Quip_RecurrenceOp : Quip_RecurrenceBase<"recurrence", (ins), [AllTypesMatch<["value", "result"]>]> {
  let summary = "Linear attention with decay, on [batch, length, heads, size] tensors";
  let description = [{
    Each head has a matrix S, with a row for each element of a key, which starts
    as zeros. Each token in turn does this:

        S = exp(decay) S
        S = S + key updateᵀ
        result = Sᵀ query

    The update is the value, as in Mamba. With a `rate` it is that of the delta
    rule, rate (value - Sᵀ key). A decay of -inf starts afresh.

    Queries and keys may have fewer heads than the values. The size of `rate` is
    1, and that of `decay` is 1 or the keys'. They and S have at least 32 bits.
  }];
  let results = (outs Quip_FloatTensor:$result);
  let assemblyFormat = [{
    $query `,` $key `,` $value `decay` $decay (`rate` $rate^)? attr-dict `:` functional-type(operands, results)
  }];
}

def Quip_RecurrenceBackwardOp : Quip_RecurrenceBase<"recurrence_backward", (ins Quip_FloatTensor:$grad_output),
    [AllTypesMatch<["value", "grad_output", "grad_value"]>, AllTypesMatch<["grad_query", "grad_key"]>,
     AllTypesMatch<["decay", "grad_decay"]>]> {
  let summary = "The gradients of a `quip.recurrence`, whose states it computes again";
  let description = [{
    Those of queries and keys have a head for each of the values'.
  }];
  let results = (outs Quip_FloatTensor:$grad_query, Quip_FloatTensor:$grad_key, Quip_FloatTensor:$grad_value,
                      Quip_WideFloatTensor:$grad_decay, Optional<Quip_WideFloatTensor>:$grad_rate);
  let assemblyFormat = [{
    $grad_output `of` $query `,` $key `,` $value `decay` $decay (`rate` $rate^)? attr-dict `:`
    functional-type(operands, results)
  }];
}

#endif // QUIP_RECURRENCE_OPS_TD
