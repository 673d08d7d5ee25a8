// An op from outside the compiler: all that it takes is in this folder.

include "dialects/Quip/Interfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"
include "include/quipc/Autodiff/VjpOpInterface.td"

def Example_Dialect : Dialect {
  let name = "example";
  let cppNamespace = "::example";
}

def Example_DistanceOp : Op<Example_Dialect, "distance",
    [Pure, Quip_Library<>, DeclareOpInterfaceMethods<VjpOpInterface>]> {
  let summary = "The squared distance from each row of `points` to each row of `centres`";
  let arguments = (ins 2DTensorOf<[F32]>:$points, 2DTensorOf<[F32]>:$centres);
  let results = (outs 2DTensorOf<[F32]>:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Example_SilentOp : Op<Example_Dialect, "silent", [Pure]> {
  let summary = "An op that answers nothing";
  let arguments = (ins AnyTensor:$input);
  let results = (outs AnyTensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}
