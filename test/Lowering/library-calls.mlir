// DEFINE: %{lower} = quipc-opt %s --mlir-print-local-scope --quip-lay-out-state --convert-quip-to-qexec
// RUN: %{lower} | FileCheck %s --check-prefixes=CHECK,FREE
// RUN: %{lower}=deterministic | FileCheck %s --check-prefixes=CHECK,FIXED

quip.state @x internal : tensor<3x16xbf16>
quip.state @w internal : tensor<4x8xbf16>
quip.state @bias internal : tensor<1x4xbf16>
quip.state @y internal : tensor<3x4xbf16>

// Views become strides, and no kernel runs.
// CHECK-LABEL: @product
// CHECK-NOT: qexec.launch
// CHECK: qexec.matmul(%{{.*}} : memref<1x3x8xbf16, {{.*}} -> (d1 * 16 + d2 + 8)>>,
// CHECK-SAME: memref<1x8x4xbf16, {{.*}} -> (d1 + d2 * 8)>>)
// CHECK-SAME: plus(%{{.*}} : memref<1x3x4xbf16, {{.*}} -> (d2)>>)
// CHECK-SAME: outs(%{{.*}} : memref<1x3x4xbf16>)
// CHECK-NEXT: return
func.func @product() {
  %x = quip.read @x : tensor<3x16xbf16>
  %w = quip.read @w : tensor<4x8xbf16>
  %bias = quip.read @bias : tensor<1x4xbf16>
  %half = quip.slice %x dim 1 from 8 step 1 : tensor<3x16xbf16> -> tensor<3x8xbf16>
  %turned = quip.transpose %w [1, 0] : tensor<4x8xbf16> -> tensor<8x4xbf16>
  %spread = quip.broadcast %bias : tensor<1x4xbf16> -> tensor<3x4xbf16>
  %y = quip.matmul %half, %turned plus %spread : (tensor<3x8xbf16>, tensor<8x4xbf16>, tensor<3x4xbf16>) -> tensor<3x4xbf16>
  quip.write @y, %y : tensor<3x4xbf16>
  return
}

!heads = tensor<1x4x2x8xbf16>
!stats = tensor<1x2x4xf32>
quip.state @q internal : tensor<1x2x4x8xbf16>
quip.state @mask internal : tensor<1x1x4x4xbf16>
quip.state @seed internal : tensor<i64>

// A fixed order needs room for the gradient of the scores, and none for sums of the queries'.
// CHECK-LABEL: @attention
// CHECK: qexec.attention ins({{.*}} d1 * 8 + d2 * 32 + d3)>>)
// CHECK-SAME: bias(%{{.*}} : memref<1x1x4x4xbf16>) seed(%{{.*}} : memref<i64>)
// CHECK-SAME: {causal, dropout = 5.000000e-01 : f64, scale = 2.500000e-01 : f64}
// FREE: qexec.attention {{.*}} workspace(%{{.*}} : memref<71684xi8>) {causal
// FIXED: qexec.attention {{.*}} workspace(%{{.*}} : memref<71680xi8>) {causal
func.func @attention() {
  %stored = quip.read @q : tensor<1x2x4x8xbf16>
  %mask = quip.read @mask : tensor<1x1x4x4xbf16>
  %seed = quip.read @seed : tensor<i64>
  %q = quip.transpose %stored [0, 2, 1, 3] : tensor<1x2x4x8xbf16> -> !heads
  %o, %stats = quip.fused_attention %q, %q, %q bias %mask seed %seed {causal, dropout = 0.5, scale = 0.25}
      : (!heads, !heads, !heads, tensor<1x1x4x4xbf16>, tensor<i64>) -> (!heads, !stats)
  %gradients:3 = quip.fused_attention_backward %q, %q, %q, %o, %stats, %o bias %mask seed %seed
      {causal, dropout = 0.5, scale = 0.25}
      : (!heads, !heads, !heads, !heads, !stats, !heads, tensor<1x1x4x4xbf16>, tensor<i64>) -> (!heads, !heads, !heads)
  return
}
