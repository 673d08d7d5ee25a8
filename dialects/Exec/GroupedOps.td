#ifndef EXEC_GROUPED_OPS_TD
#define EXEC_GROUPED_OPS_TD

include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// Including ExecOps.td would generate its ops a second time.
def Exec_Dialect : Dialect {
  let name = "qexec";
  let cppNamespace = "::quipc::qexec";
}

def Exec_LiveRowsOp : Op<Exec_Dialect, "live_rows",
    [Pure, HasParent<"KernelOp">, AllTypesMatch<["input", "result"]>]> {
  let summary = "An element of a `quip.live_rows` with that many `rows`";
  let arguments = (ins AnyFloat:$input, I64:$count, SI64Attr:$rows);
  let results = (outs AnyFloat:$result);
  let assemblyFormat = "$input `,` $count `of` $rows attr-dict `:` type($result)";
}

#endif // EXEC_GROUPED_OPS_TD
