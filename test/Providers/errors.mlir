// RUN: quipc-opt %s --verify-diagnostics --qexec-select-kernels

!v = memref<4xf32>
func.func @no_provider() {
  %bytes = qexec.buffer 16 in 4 at 0
  %data = qexec.view %bytes : !v
  %0 = qexec.call ins(%data : !v) outs(%data : !v) workspace(%data : !v) {
  ^bb0(%x: tensor<4xf32>):
    // expected-error @below {{has no kernel: none of the target's providers offers one for these operands}}
    %y = quip.all_reduce sum %x : tensor<4xf32>
  }
  return
}
