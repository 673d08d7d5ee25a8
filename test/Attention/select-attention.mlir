// RUN: quipc-opt %s --quip-select-attention | FileCheck %s --implicit-check-not=quip.attention

!heads = tensor<2x3x4x8xbf16>
!mask = tensor<2x4x3x3xi1>

quip.state @q input : !heads
quip.state @padding input : tensor<2x1x1x3xi1>
quip.state @loss loss : !heads

// Heads share the spans of 3 queries and 3 keys. The mask stays a vector, which a score in a run does not need.
// CHECK-LABEL: @padded
// CHECK: %[[PADDING:.*]] = quip.read @padding
// CHECK: %[[SPANS:.*]] = quip.concat {{.*}} -> tensor<2x6x4xi32>
// CHECK: quip.fused_attention {{.*}} with %[[PADDING]] spans %[[SPANS]]
// CHECK-NEXT: ^bb0(%[[SCORE:.*]]: tensor<f32>, %[[SEES:.*]]: tensor<i1>, %[[WITHIN:.*]]: tensor<i1>)
// CHECK: %[[MASKED:.*]] = quip.select %[[SEES]], %[[SCORE]],
// CHECK-NEXT: quip.select %[[WITHIN]], %[[SCORE]], %[[MASKED]]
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

// Without a mask there are no spans.
// CHECK-LABEL: @capped
// CHECK: quip.fused_attention %0, %0, %0 {scale
// CHECK: quip.tanh %{{.*}} : tensor<f32>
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
