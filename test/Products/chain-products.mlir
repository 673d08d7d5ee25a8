// RUN: quipc-opt %s --quip-chain-products | FileCheck %s

!rows = tensor<64x32xbf16>
!wide = tensor<64x32xf32>
!square = tensor<32x32xbf16>
quip.state @x input : !rows
quip.state @u input : tensor<64x4xbf16>
quip.state @w frozen : !square
quip.state @b parameter : tensor<4x32xbf16>
quip.state @out internal : !rows

// The adapter goes first and takes over the bias. Its factor moves to its weight.
// CHECK-LABEL: func.func @adapter
// CHECK: %[[BIAS:.*]] = quip.constant dense<3.0
// CHECK: %[[SCALED:.*]] = quip.mul %{{.*}} : tensor<4x32xf32>
// CHECK: %[[WEIGHT:.*]] = quip.convert %[[SCALED]]
// CHECK: %[[THIN:.*]] = quip.matmul %{{.*}}, %[[WEIGHT]] plus %[[BIAS]]
// CHECK: %[[BOTH:.*]] = quip.matmul %[[X:.*]], %{{.*}} plus %[[THIN]]
// CHECK: %[[SUM:.*]] = quip.add %[[X]], %[[BOTH]]
// CHECK: quip.write @out, %[[SUM]]
func.func @adapter() {
  %x = quip.read @x : !rows
  %u = quip.read @u : tensor<64x4xbf16>
  %w = quip.read @w : !square
  %b = quip.read @b : tensor<4x32xbf16>
  %bias = quip.constant dense<3.0> : !rows
  %half = quip.constant dense<0.5> : !wide
  %base = quip.matmul %x, %w plus %bias : (!rows, !square, !rows) -> !rows
  %0 = quip.matmul %u, %b : (tensor<64x4xbf16>, tensor<4x32xbf16>) -> !rows
  %1 = quip.convert %0 : !rows -> !wide
  %2 = quip.mul %1, %half : !wide
  %3 = quip.convert %2 : !wide -> !rows
  %4 = quip.add %base, %3 : !rows
  %5 = quip.add %x, %4 : !rows
  quip.write @out, %5 : !rows
  return
}

// Small products of one depth run side by side, and one that is used again must be stored anyway.
// CHECK-LABEL: func.func @untouched
// CHECK-NOT: plus
func.func @untouched() {
  %x = quip.read @x : !rows
  %u = quip.read @u : tensor<64x4xbf16>
  %w = quip.read @w : !square
  %b = quip.read @b : tensor<4x32xbf16>
  %0 = quip.matmul %x, %w : (!rows, !square) -> !rows
  %1 = quip.matmul %x, %w : (!rows, !square) -> !rows
  %thin = quip.matmul %u, %b : (tensor<64x4xbf16>, tensor<4x32xbf16>) -> !rows
  %2 = quip.add %0, %1 : !rows
  %3 = quip.add %2, %thin : !rows
  %4 = quip.mul %3, %thin : !rows
  quip.write @out, %4 : !rows
  return
}
