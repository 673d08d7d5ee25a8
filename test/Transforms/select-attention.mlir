// RUN: quipc-opt %s --quip-select-attention | FileCheck %s --implicit-check-not=quip.attention

!heads = tensor<2x3x4x8xbf16>
!mask = tensor<2x4x3x3xi1>
!grid = tensor<2x4x3x3xi64>

quip.state @q input : !heads
quip.state @padding input : tensor<2x1x1x3xi1>
quip.state @shared input : tensor<2x2x3x8xbf16>
quip.state @loss loss : !heads

// CHECK-LABEL: @causal
// CHECK-NEXT: quip.read @q
// CHECK-NEXT: quip.fused_attention %0, %0, %0 {causal, dropout = 0.0{{.*}}, scale = 5.000000e-01
func.func @causal() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %mask = quip.compare ge %query, %key : !grid
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @negated_causal
// CHECK-NEXT: quip.read @q
// CHECK-NEXT: quip.fused_attention %0, %0, %0 {causal, dropout = 0.0{{.*}}, scale = 5.000000e-01
func.func @negated_causal() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %future = quip.compare gt %key, %query : !grid
  %true = quip.constant dense<true> : !mask
  %mask = quip.xor %future, %true : !mask
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @additive_causal
// CHECK-NEXT: quip.read @q
// CHECK-NEXT: quip.fused_attention %0, %0, %0 {causal, dropout = 0.0{{.*}}, scale = 5.000000e-01
func.func @additive_causal() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %zero = quip.constant dense<0.0> : tensor<2x4x3x3xbf16>
  %future = quip.compare lt %query, %key : !grid
  %hidden = quip.constant dense<0xFF80> : tensor<2x4x3x3xbf16>
  %mask = quip.select %future, %hidden, %zero : tensor<2x4x3x3xbf16>
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, tensor<2x4x3x3xbf16>) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// A finite penalty hides nothing for certain.
// CHECK-LABEL: @finite_penalty
// CHECK-NOT: quip.fused_attention
// CHECK: quip.softmax
func.func @finite_penalty() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %zero = quip.constant dense<0.0> : tensor<2x4x3x3xbf16>
  %future = quip.compare lt %query, %key : !grid
  %low = quip.constant dense<-1.0e4> : tensor<2x4x3x3xbf16>
  %mask = quip.select %future, %low, %zero : tensor<2x4x3x3xbf16>
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, tensor<2x4x3x3xbf16>) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @without_the_diagonal
// CHECK: quip.fused_attention {{.*}} bias %{{.*}} {dropout
func.func @without_the_diagonal() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %mask = quip.compare lt %key, %query : !grid
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @backwards
// CHECK: quip.fused_attention {{.*}} bias %{{.*}} {dropout
func.func @backwards() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %mask = quip.compare le %query, %key : !grid
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// A prefix that all queries see is not causal.
// CHECK-LABEL: @causal_or_prefix
// CHECK: quip.fused_attention {{.*}} bias %{{.*}} {dropout
func.func @causal_or_prefix() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %padding = quip.read @padding : tensor<2x1x1x3xi1>
  %valid = quip.broadcast %padding : tensor<2x1x1x3xi1> -> !mask
  %past = quip.compare le %key, %query : !grid
  %mask = quip.or %past, %valid : !mask
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @causal_and_padded
// CHECK: quip.fused_attention {{.*}} bias %{{.*}} {causal
func.func @causal_and_padded() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %padding = quip.read @padding : tensor<2x1x1x3xi1>
  %valid = quip.broadcast %padding : tensor<2x1x1x3xi1> -> !mask
  %past = quip.compare le %key, %query : !grid
  %mask = quip.and %past, %valid : !mask
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads
  quip.write @loss, %0 : !heads
  return
}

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
  %0 = quip.attention %q, %q, %q mask %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @grouped_queries
// CHECK-NOT: quip.broadcast
// CHECK: quip.fused_attention {{.*}} (tensor<2x3x4x8xbf16>, tensor<2x3x2x8xbf16>, tensor<2x3x2x8xbf16>)
func.func @grouped_queries() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %shared = quip.read @shared : tensor<2x2x3x8xbf16>
  %split = quip.reshape %shared : tensor<2x2x3x8xbf16> -> tensor<2x2x1x3x8xbf16>
  %copies = quip.broadcast %split : tensor<2x2x1x3x8xbf16> -> tensor<2x2x2x3x8xbf16>
  %merged = quip.reshape %copies : tensor<2x2x2x3x8xbf16> -> tensor<2x4x3x8xbf16>
  %k = quip.transpose %merged [0, 2, 1, 3] : tensor<2x4x3x8xbf16> -> !heads
  %0 = quip.attention %q, %k, %k {scale = 0.5} : (!heads, !heads, !heads) -> !heads
  quip.write @loss, %0 : !heads
  return
}

// Heads 0, 1, 0, 1 are not groups.
// CHECK-LABEL: @tiled_heads
// CHECK: quip.fused_attention {{.*}} (tensor<2x3x4x8xbf16>, tensor<2x3x4x8xbf16>, tensor<2x3x4x8xbf16>)
func.func @tiled_heads() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %shared = quip.read @shared : tensor<2x2x3x8xbf16>
  %split = quip.reshape %shared : tensor<2x2x3x8xbf16> -> tensor<2x1x2x3x8xbf16>
  %copies = quip.broadcast %split : tensor<2x1x2x3x8xbf16> -> tensor<2x2x2x3x8xbf16>
  %merged = quip.reshape %copies : tensor<2x2x2x3x8xbf16> -> tensor<2x4x3x8xbf16>
  %k = quip.transpose %merged [0, 2, 1, 3] : tensor<2x4x3x8xbf16> -> !heads
  %0 = quip.attention %q, %k, %k {scale = 0.5} : (!heads, !heads, !heads) -> !heads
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
