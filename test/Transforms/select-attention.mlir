// RUN: quipc-opt %s --quip-select-attention | FileCheck %s --implicit-check-not=quip.attention

!heads = tensor<2x3x4x8xbf16>
!mask = tensor<2x4x3x3xi1>

quip.state @q input : !heads
quip.state @padding input : tensor<2x1x1x3xi1>
quip.state @loss loss : !heads

// Heads share the bias. A query that sees no key is shown all, and then gives zeros.
// CHECK-LABEL: @padded
// CHECK: %[[SEES_ANY:.*]] = quip.reduce max {{.*}} -> tensor<2x1x3x1xi1>
// CHECK: %[[ROWS:.*]] = quip.broadcast %[[SEES_ANY]]
// CHECK: %[[BIAS:.*]] = quip.select %[[ROWS]], {{.*}} : tensor<2x1x3x3xbf16>
// CHECK: %[[OUTPUT:.*]], %{{.*}} = quip.fused_attention {{.*}} bias %[[BIAS]]
// CHECK: %[[ZEROED:.*]] = quip.select %{{.*}}, %[[OUTPUT]],
// CHECK: quip.write @loss, %[[ZEROED]]
func.func @padded() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %padding = quip.read @padding : tensor<2x1x1x3xi1>
  %mask = quip.broadcast %padding : tensor<2x1x1x3xi1> -> !mask
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads {
  ^bb0(%score: tensor<f32>, %sees: tensor<i1>):
    %never = quip.constant dense<0xFF800000> : tensor<f32>
    %changed = quip.select %sees, %score, %never : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @dropout
// CHECK: quip.read @random_state
// CHECK: %[[SEED:.*]] = quip.random_bits %{{.*}} from 7
// CHECK: quip.fused_attention {{.*}} seed %[[SEED]] {dropout = 2.500000e-01
func.func @dropout() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %0 = quip.attention %q, %q, %q {scale = 0.5, dropout = 0.25, stream = 7 : si64} : (!heads, !heads, !heads) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// No provider takes a cap, so the general path applies it to all scores.
// CHECK-LABEL: @capped
// CHECK: %[[CAPPED:.*]] = quip.tanh %{{.*}} : tensor<2x4x3x3xf32>
// CHECK: quip.softmax %[[CAPPED]]
func.func @capped() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %0 = quip.attention %q, %q, %q {scale = 0.5} : (!heads, !heads, !heads) -> !heads {
  ^bb0(%score: tensor<f32>):
    %changed = quip.tanh %score : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}
