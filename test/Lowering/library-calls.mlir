// DEFINE: %{lower} = quipc-opt --mlir-print-local-scope --quip-lay-out-state --convert-quip-to-qexec
// RUN: %{lower} %s | FileCheck %s --check-prefixes=CHECK,FREE
// RUN: sed 's/^quip.state @x/module attributes {quip.target = #quip.target<card = "H100", deterministic = true>} { &/' %s > %t
// RUN: echo '}' >> %t && %{lower} %t | FileCheck %s --check-prefixes=CHECK,FIXED

!heads = tensor<1x256x2x8xbf16>
!stats = tensor<1x2x256xf32>
quip.state @x internal : tensor<3x16xbf16>
quip.state @w internal : tensor<4x8xbf16>
quip.state @bias internal : tensor<1x4xbf16>
quip.state @y internal : tensor<3x4xbf16>

// Views become strides, and no kernel runs.
// CHECK-LABEL: @product
// CHECK-NOT: qexec.launch
// CHECK: qexec.call ins(%{{.*}} : memref<3x8xbf16, {{.*}} -> (d0 * 16 + d1 + 8)>>,
// CHECK-SAME: memref<8x4xbf16, {{.*}} -> (d0 + d1 * 8)>>,
// CHECK-SAME: memref<3x4xbf16, {{.*}} -> (d1)>>)
// CHECK-SAME: outs(%{{.*}} : memref<3x4xbf16>)
// CHECK-NEXT: ^bb0
// CHECK-NEXT: quip.matmul %arg0, %arg1 plus %arg2
// CHECK-NEXT: }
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

quip.state @q internal : tensor<1x2x256x8xbf16>
quip.state @mask internal : tensor<1x512x4xi32>
quip.state @seed internal : tensor<i64>

// A fixed order needs no room for sums of the queries' gradients.
// CHECK-LABEL: @attention
// CHECK: qexec.call ins({{.*}} d1 * 8 + d2 * 2048 + d3)>>, memref<1x512x4xi32>, memref<i64>)
// CHECK: quip.fused_attention %arg0, %arg1, %arg2 spans %arg3 seed %arg4
// CHECK-SAME: {causal, dropout = 5.000000e-01 : f64, scale = 2.500000e-01 : f64}
// FREE: qexec.call {{.*}} workspace(%{{.*}} : memref<135424xi8>)
// FIXED: qexec.call {{.*}} workspace(%{{.*}} : memref<4352xi8>)
// CHECK: quip.fused_attention_backward {{.*}} {causal
func.func @attention() {
  %stored = quip.read @q : tensor<1x2x256x8xbf16>
  %mask = quip.read @mask : tensor<1x512x4xi32>
  %seed = quip.read @seed : tensor<i64>
  %q = quip.transpose %stored [0, 2, 1, 3] : tensor<1x2x256x8xbf16> -> !heads
  %o, %stats = quip.fused_attention %q, %q, %q spans %mask seed %seed {causal, dropout = 0.5, scale = 0.25}
      : (!heads, !heads, !heads, tensor<1x512x4xi32>, tensor<i64>) -> (!heads, !stats)
  %gradients:3 = quip.fused_attention_backward %q, %q, %q, %o, %stats, %o spans %mask seed %seed
      {causal, dropout = 0.5, scale = 0.25}
      : (!heads, !heads, !heads, !heads, !stats, !heads, tensor<1x512x4xi32>, tensor<i64>) -> (!heads, !heads, !heads)
  return
}
