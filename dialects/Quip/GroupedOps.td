#ifndef QUIP_GROUPED_OPS_TD
#define QUIP_GROUPED_OPS_TD

// Products whose rows fall into groups that only the device knows. Their `route`
// says which group each row is in, in one of three ways:
//
// - Routed: rows are [tokens, picks, columns], and `route` is an i64 group for
//   each of them, which is clamped into range. Weights have a matrix per group.
// - The same, where `quip-decompose` has made a `quip.sort_rows` of `route`.
// - Counted: all tensors are matrices, and `route` is one i64. That many rows,
//   from the first on, are the only group. The number must be a multiple of
//   `kCountGranule`, and may exceed the rows.

include "dialects/Quip/Interfaces.td"
include "dialects/Quip/QuipBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Quip_Table : Quip_TensorOf<[I32], "i32">;
def Quip_Route : Quip_TensorOf<[I32, I64], "i32 or i64">;

def Quip_SortRowsOp : Quip_Op<"sort_rows", [Pure, Quip_Library<>]> {
  let summary = "A table of the rows in each group, from each row's choice of one";
  let description = [{
    It is a vector of three parts: where each group starts in the order and the
    last one ends; the rows in that order, which is stable; and each row's place
    in it. Choices are clamped into range.
  }];
  let arguments = (ins Quip_IndexTensor:$choices, SI64Attr:$groups);
  let results = (outs Quip_Table:$result);
  let builders = [OpBuilder<(ins "::mlir::Value":$choices, "int64_t":$groups)>];
  let assemblyFormat = "$choices `into` $groups attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

class Quip_GroupedOp<string mnemonic, list<string> overridden = []>
    : Quip_Op<mnemonic, [Pure, AllElementTypesMatch<["lhs", "rhs"]>,
                         Quip_Library<overridden # ["sharesOperands", "getProfileKind", "describe"]>]> {
  let results = (outs Quip_FloatTensor:$result);
  let extraClassDeclaration = [{
    bool isCounted() { return rankOf(getLhs()) == 2; }
    int64_t countGroups();
  }];
  let hasVerifier = 1;
}

def Quip_GroupedMatmulOp : Quip_GroupedOp<"grouped_matmul"> {
  let summary = "Each row of `lhs` times its group's matrix in `rhs`, or times that matrix `transposed`";
  let description = [{
    Rows keep their places. One that is in no group has a meaningless result, to
    be selected away.
  }];
  let arguments = (ins Quip_FloatTensor:$lhs, Quip_FloatTensor:$rhs, Quip_Route:$route, UnitAttr:$transposed);
  let builders = [OpBuilder<(ins "::mlir::Value":$lhs, "::mlir::Value":$rhs, "::mlir::Value":$route,
                                 "bool":$transposed)>];
  let assemblyFormat = [{
    $lhs `,` $rhs (`transposed` $transposed^)? `by` $route attr-dict `:` functional-type(operands, results)
  }];
}

def Quip_GroupedOuterOp : Quip_GroupedOp<"grouped_outer", ["getInPlaceOperand"]> {
  let summary = "For each group, its rows of `lhs`, transposed, times its rows of `rhs`";
  let description = [{
    The result has the operands' type or, for 16 bits, f32. Only one of 32 bits or
    more takes an addend.
  }];
  let arguments = (ins Quip_FloatTensor:$lhs, Quip_FloatTensor:$rhs, Quip_Route:$route,
                       Optional<Quip_WideFloatTensor>:$addend);
  let assemblyFormat = "$lhs `,` $rhs `by` $route (`plus` $addend^)? attr-dict `:` functional-type(operands, results)";
}

def Quip_LiveRowsOp : Quip_Op<"live_rows", [Pure, Elementwise, AllTypesMatch<["input", "result"]>]> {
  let summary = "Its input, a matrix of which only the first `count` rows matter";
  let description = [{
    `count` is one number, broadcast. Whatever is computed from a later row must
    be selected away, or go to a counted product. A kernel may then skip that row.
  }];
  let arguments = (ins Quip_FloatTensor:$input, Quip_IndexTensor:$count);
  let results = (outs Quip_FloatTensor:$result);
  let assemblyFormat = "$input `,` $count attr-dict `:` type($input) `,` type($count)";
  let hasVerifier = 1;
}

#endif // QUIP_GROUPED_OPS_TD
