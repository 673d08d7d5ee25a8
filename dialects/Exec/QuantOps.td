#ifndef EXEC_QUANT_OPS_TD
#define EXEC_QUANT_OPS_TD

include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// Including ExecOps.td would generate its ops a second time.
def Exec_Dialect : Dialect {
  let name = "qexec";
  let cppNamespace = "::quipc::qexec";
}

def Exec_HadamardOp : Op<Exec_Dialect, "hadamard", [Pure, HasParent<"KernelOp">, SameTypeOperands]> {
  let summary = "A `quip.hadamard` of this row, from which any column may load";
  let description = [{
    The row that it transforms has the kernel's columns once for each of `pieces`,
    which are this column's elements.
  }];
  let arguments = (ins Variadic<AnyFloat>:$pieces, UnitAttr:$transposed);
  let results = (outs MemRefRankOf<[AnyFloat], [1]>:$result);
  let assemblyFormat = "(`transposed` $transposed^)? $pieces attr-dict `:` functional-type($pieces, $result)";
}

def Exec_DecodeOp : Op<Exec_Dialect, "decode", [HasParent<"KernelOp">]> {
  let summary = "A `quip.decode` from a kernel's inputs to its output, as its only op";
  let arguments = (ins StrAttr:$codec, DenseF64ArrayAttr:$numbers);
  let assemblyFormat = "$codec $numbers attr-dict";
}

#endif // EXEC_QUANT_OPS_TD
