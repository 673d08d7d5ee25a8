#ifndef EXEC_QUANT_OPS_TD
#define EXEC_QUANT_OPS_TD

include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// Including ExecOps.td would generate its ops a second time.
def Exec_Dialect : Dialect {
  let name = "qexec";
  let cppNamespace = "::quipc::qexec";
}

def Exec_HadamardOp : Op<Exec_Dialect, "hadamard",
    [Pure, HasParent<"KernelOp">, AllTypesMatch<["input", "result"]>]> {
  let summary = "This column's element of a `quip.hadamard` of this row";
  let arguments = (ins AnyFloat:$input, UnitAttr:$transposed);
  let results = (outs AnyFloat:$result);
  let assemblyFormat = "(`transposed` $transposed^)? $input attr-dict `:` type($result)";
}

def Exec_DecodeOp : Op<Exec_Dialect, "decode", [HasParent<"KernelOp">]> {
  let summary = "A `quip.decode` from a kernel's inputs to its output, as its only op";
  let arguments = (ins StrAttr:$codec, DenseF64ArrayAttr:$numbers);
  let assemblyFormat = "$codec $numbers attr-dict";
}

#endif // EXEC_QUANT_OPS_TD
