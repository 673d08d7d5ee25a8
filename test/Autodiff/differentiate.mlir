// Which gradients are computed, and in which type. test/python checks each rule's numbers.
// RUN: quipc-opt %s --split-input-file --quip-differentiate | FileCheck %s

quip.state @base frozen : tensor<4x4xf32>
quip.state @head frozen : tensor<4x4xf32>
quip.state @adapter parameter : tensor<4x4xf32>
quip.state @x input : tensor<4x4xf32>
quip.state @loss loss : tensor<4x4xf32>

// One product passes the gradient through the head, and one gives the adapter's.
// CHECK-LABEL: @frozen_tensors_cost_nothing
// CHECK-COUNT-3: quip.matmul
// CHECK: quip.write @loss
// CHECK-COUNT-2: quip.matmul
// CHECK-NEXT: quip.write @adapter.gradient, %{{.*}} combine sum
// CHECK-NEXT: return
func.func @frozen_tensors_cost_nothing() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<4x4xf32>
  %base = quip.read @base : tensor<4x4xf32>
  %adapter = quip.read @adapter : tensor<4x4xf32>
  %head = quip.read @head : tensor<4x4xf32>
  %0 = quip.matmul %x, %base : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = quip.matmul %0, %adapter : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %2 = quip.matmul %1, %head : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  quip.write @loss, %2 : tensor<4x4xf32>
  return
}

// CHECK-LABEL: @eval
// CHECK-NEXT: quip.read
// CHECK-NEXT: quip.write @loss
// CHECK-NEXT: return
// CHECK: quip.state @adapter.gradient gradient
// CHECK-NOT: gradient
func.func @eval() attributes {quip.per_micro_batch} {
  %adapter = quip.read @adapter : tensor<4x4xf32>
  quip.write @loss, %adapter : tensor<4x4xf32>
  return
}

// -----

quip.state @w parameter : tensor<4xf32>
quip.state @loss loss : tensor<4xf32>

// Both reads count. The detached use and the comparison give nothing.
// CHECK-LABEL: @uses_add_up
// CHECK: quip.write @loss
// CHECK-NOT: quip.cos
// CHECK: %[[SECOND:.*]] = quip.neg
// CHECK-NOT: quip.cos
// CHECK: %[[TOTAL:.*]] = quip.add %[[SECOND]],
// CHECK-NEXT: quip.write @w.gradient, %[[TOTAL]]
func.func @uses_add_up() attributes {quip.per_micro_batch} {
  %first = quip.read @w : tensor<4xf32>
  %second = quip.read @w : tensor<4xf32>
  %wave = quip.sin %first : tensor<4xf32>
  %detached = quip.stop_gradient %wave : tensor<4xf32>
  %is_below = quip.compare lt %wave, %first : tensor<4xf32>
  %mask = quip.convert %is_below : tensor<4xi1> -> tensor<4xf32>
  %0 = quip.sub %first, %second : tensor<4xf32>
  %1 = quip.mul %0, %detached : tensor<4xf32>
  %2 = quip.mul %1, %mask : tensor<4xf32>
  quip.write @loss, %2 : tensor<4xf32>
  return
}

// -----

quip.state @w parameter : tensor<2x4xf32>
quip.state @x input : tensor<3x4xbf16>
quip.state @loss loss : tensor<3x2xbf16>

// The product writes f32, so that the gradient is never rounded to 16 bits.
// CHECK-LABEL: @autocast
// CHECK: quip.write @loss
// CHECK: %[[PRODUCT:.*]] = quip.matmul {{.*}}xbf16>) -> tensor<4x2xf32>
// CHECK-NEXT: %[[GRADIENT:.*]] = quip.transpose %[[PRODUCT]]
// CHECK-NEXT: quip.write @w.gradient, %[[GRADIENT]]
func.func @autocast() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<3x4xbf16>
  %w = quip.read @w : tensor<2x4xf32>
  %cast = quip.convert %w : tensor<2x4xf32> -> tensor<2x4xbf16>
  %turned = quip.transpose %cast [1, 0] : tensor<2x4xbf16> -> tensor<4x2xbf16>
  %0 = quip.matmul %x, %turned : (tensor<3x4xbf16>, tensor<4x2xbf16>) -> tensor<3x2xbf16>
  quip.write @loss, %0 : tensor<3x2xbf16>
  return
}

// -----

quip.state @table parameter : tensor<9xbf16>
quip.state @tokens input : tensor<4xi64>
quip.state @loss loss : tensor<4xbf16>

// CHECK-LABEL: @narrow_embedding
// CHECK: %[[TOKENS:.*]] = quip.read @tokens
// CHECK: %[[GRADIENT:.*]] = quip.scatter_add %{{.*}}[%[[TOKENS]]], {{.*}} -> tensor<9xf32>
// CHECK-NEXT: quip.write @table.gradient, %[[GRADIENT]]
func.func @narrow_embedding() attributes {quip.per_micro_batch} {
  %tokens = quip.read @tokens : tensor<4xi64>
  %table = quip.read @table : tensor<9xbf16>
  %0 = quip.gather %table[%tokens] dim 0 : (tensor<9xbf16>, tensor<4xi64>) -> tensor<4xbf16>
  quip.write @loss, %0 : tensor<4xbf16>
  return
}

// -----

!heads = tensor<1x4x2x8xbf16>
quip.state @q parameter : !heads
quip.state @seed internal : tensor<i64>
quip.state @spans input : tensor<1x8x4xi32>
quip.state @loss loss : !heads

// Backward must draw the same mask.
// CHECK-LABEL: @attention
// CHECK: %[[OUTPUT:.*]], %[[STATS:.*]] = quip.fused_attention {{.*}} [[OPTIONS:spans .* seed .* {causal, .*}]] :
// CHECK: quip.fused_attention_backward %{{.*}}, %[[OUTPUT]], %[[STATS]], %{{.*}} [[OPTIONS]] :
func.func @attention() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %seed = quip.read @seed : tensor<i64>
  %spans = quip.read @spans : tensor<1x8x4xi32>
  %0:2 = quip.fused_attention %q, %q, %q spans %spans seed %seed {causal, dropout = 0.5, scale = 0.25}
      : (!heads, !heads, !heads, tensor<1x8x4xi32>, tensor<i64>) -> (!heads, tensor<1x2x4xf32>)
  quip.write @loss, %0#0 : !heads
  return
}
