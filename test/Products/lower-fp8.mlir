// RUN: quipc-opt %s --quip-lower-fp8 | FileCheck %s --implicit-check-not=fp8_operand

!x = tensor<20x32xbf16>
!y = tensor<20x48xbf16>
!w = tensor<48x32xbf16>
quip.state @x input : !x
quip.state @dy input : !y
quip.state @w parameter : !w
quip.state @loss loss : !y
quip.state @dx internal : !x
quip.state @dw gradient : tensor<48x32xf32>

// Each of the three tensors is rounded once. The weight's gradient pads the rows.
// CHECK-LABEL: func.func @train
// CHECK: %[[X:.*]] = quip.convert {{.*}} -> tensor<20x32xf8E4M3FN>
// CHECK: %[[W:.*]] = quip.convert {{.*}} -> tensor<48x32xf8E4M3FN>
// CHECK: quip.scaled_matmul %[[X]], %[[W]] times %[[XS:[0-9]+]], %[[WS:[0-9]+]]
// CHECK: %[[DY:.*]] = quip.convert {{.*}} -> tensor<20x48xf8E4M3FN>
// CHECK: quip.mul %[[DYS:[0-9]+]], %[[XS]]
// CHECK: %[[WT:.*]] = quip.transpose_fp8 %[[W]] :
// CHECK: quip.scaled_matmul %[[DY]], %[[WT]] times %[[DYS]], %[[WS]]
// CHECK: %[[DYT:.*]] = quip.transpose_fp8 %[[DY]] times {{.*}} -> tensor<48x32xf8E4M3FN>
// CHECK: %[[XT:.*]] = quip.transpose_fp8 %[[X]] : {{.*}} -> tensor<32x32xf8E4M3FN>
// CHECK: quip.scaled_matmul %[[DYT]], %[[XT]] {{.*}} -> tensor<48x32xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %0 = quip.read @x : !x
  %1 = quip.read @w : !w
  %x = quip.fp8_operand %0 : !x
  %w = quip.fp8_operand weight %1 : !w
  %t = quip.transpose %w [1, 0] : !w -> tensor<32x48xbf16>
  %y = quip.matmul %x, %t : (!x, tensor<32x48xbf16>) -> !y
  %dy = quip.read @dy : !y
  %dx = quip.matmul %dy, %w : (!y, !w) -> !x
  %u = quip.transpose %dy [1, 0] : !y -> tensor<48x20xbf16>
  %dw = quip.matmul %u, %x : (tensor<48x20xbf16>, !x) -> tensor<48x32xf32>
  quip.write @loss, %y : !y
  quip.write @dx, %dx : !x
  quip.write @dw, %dw : tensor<48x32xf32>
  return
}
