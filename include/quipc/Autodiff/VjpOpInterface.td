#ifndef QUIPC_VJP_OP_INTERFACE_TD
#define QUIPC_VJP_OP_INTERFACE_TD

include "mlir/IR/OpBase.td"

def VjpOpInterface : OpInterface<"VjpOpInterface"> {
  let cppNamespace = "::quipc";
  let description = [{
    The reverse-mode derivative of an op's first result. Rules are attached from
    outside the dialect.
  }];
  let methods = [
    InterfaceMethod<[{
      Given the gradient of the first result, sets `gradients[i]` for each operand
      with `wanted[i]`. One left null is zero.
    }], "void", "buildVjp",
    (ins "::quipc::quip::TensorBuilder &":$builder, "::mlir::Value":$gradient,
         "::llvm::ArrayRef<bool>":$wanted,
         "::llvm::MutableArrayRef<::mlir::Value>":$gradients)>
  ];
}

#endif // QUIPC_VJP_OP_INTERFACE_TD
