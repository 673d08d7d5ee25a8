// RUN: not quipc-opt %s --quip-differentiate 2>&1 | FileCheck %s --check-prefix=ERROR
// ERROR: error: no gradient reaches idle, layer.detached: unused, detached or only used under no_grad.
// ERROR-SAME: Freeze them, or pass allow_unused=True

// RUN: quipc-opt %s --quip-differentiate=allow-unused | FileCheck %s --implicit-check-not=.gradient
// CHECK: quip.state @idle frozen
// CHECK: quip.state @detached frozen
// CHECK: quip.state @floored parameter
// CHECK: quip.write @floored.gradient
// CHECK: quip.state @floored.gradient

quip.state @idle parameter : tensor<f32>
quip.state @detached parameter {label = "layer.detached"} : tensor<f32>
// Its gradient is zero, not absent: weight decay still applies.
quip.state @floored parameter : tensor<f32>
quip.state @loss loss : tensor<f32>

func.func @train() attributes {quip.per_micro_batch} {
  %detached = quip.read @detached : tensor<f32>
  %floored = quip.read @floored : tensor<f32>
  %0 = quip.stop_gradient %detached : tensor<f32>
  %1 = quip.floor %floored : tensor<f32>
  %2 = quip.add %0, %1 : tensor<f32>
  quip.write @loss, %2 : tensor<f32>
  return
}
