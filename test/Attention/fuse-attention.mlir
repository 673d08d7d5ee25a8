// RUN: quipc-opt %s --quip-fuse-attention | FileCheck %s

!heads = tensor<2x3x4x8xbf16>
!mask = tensor<2x4x3x3xi1>
!scores = tensor<2x4x3x3xf32>
!matrices = tensor<8x3x8xbf16>
!grid = tensor<2x4x3x3xi64>

quip.state @q input : !heads
quip.state @padding input : tensor<2x1x1x3xi1>
quip.state @shared input : tensor<2x2x3x8xbf16>
quip.state @matrices input : !matrices
quip.state @result internal : !matrices
quip.state @loss loss : !heads

// CHECK: #quip.obstacle<{{.*}}needs a 16-bit type

// CHECK-LABEL: @causal
// CHECK-NEXT: quip.read @q
// CHECK-NEXT: quip.attention %0, %0, %0 {causal, scale = 5.000000e-01
func.func @causal() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %mask = quip.compare ge %query, %key : !grid
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads {
  ^bb0(%score: tensor<f32>, %sees: tensor<i1>):
    %never = quip.constant dense<0xFF800000> : tensor<f32>
    %changed = quip.select %sees, %score, %never : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @negated_causal
// CHECK-NEXT: quip.read @q
// CHECK-NEXT: quip.attention %0, %0, %0 {causal, scale = 5.000000e-01
func.func @negated_causal() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %future = quip.compare gt %key, %query : !grid
  %true = quip.constant dense<true> : !mask
  %mask = quip.xor %future, %true : !mask
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads {
  ^bb0(%score: tensor<f32>, %sees: tensor<i1>):
    %never = quip.constant dense<0xFF800000> : tensor<f32>
    %changed = quip.select %sees, %score, %never : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @additive_causal
// CHECK-NEXT: quip.read @q
// CHECK-NEXT: quip.attention %0, %0, %0 {causal, scale = 5.000000e-01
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
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, tensor<2x4x3x3xbf16>) -> !heads {
  ^bb0(%score: tensor<f32>, %term: tensor<bf16>):
    %wider = quip.convert %term : tensor<bf16> -> tensor<f32>
    %changed = quip.add %score, %wider : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// A mild penalty hides nothing for certain.
// CHECK-LABEL: @finite_penalty
// CHECK: quip.attention {{.*}} with %{{.*}} {scale
// CHECK: quip.add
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
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, tensor<2x4x3x3xbf16>) -> !heads {
  ^bb0(%score: tensor<f32>, %term: tensor<bf16>):
    %wider = quip.convert %term : tensor<bf16> -> tensor<f32>
    %changed = quip.add %score, %wider : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @without_the_diagonal
// CHECK: quip.attention {{.*}} with %{{.*}} {scale
func.func @without_the_diagonal() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %mask = quip.compare lt %key, %query : !grid
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads {
  ^bb0(%score: tensor<f32>, %sees: tensor<i1>):
    %never = quip.constant dense<0xFF800000> : tensor<f32>
    %changed = quip.select %sees, %score, %never : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @backwards
// CHECK-NEXT: quip.read @q
// CHECK-NEXT: quip.attention %0, %0, %0 {scale = 5.000000e-01 : f64, window = array<i64: 0, 1073741824>}
func.func @backwards() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  %column = quip.iota : tensor<1x1x3x1xi64>
  %row = quip.iota : tensor<1x1x1x3xi64>
  %query = quip.broadcast %column : tensor<1x1x3x1xi64> -> !grid
  %key = quip.broadcast %row : tensor<1x1x1x3xi64> -> !grid
  %mask = quip.compare le %query, %key : !grid
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads {
  ^bb0(%score: tensor<f32>, %sees: tensor<i1>):
    %never = quip.constant dense<0xFF800000> : tensor<f32>
    %changed = quip.select %sees, %score, %never : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// A prefix that all queries see is not causal.
// CHECK-LABEL: @causal_or_prefix
// CHECK: quip.attention {{.*}} with %{{.*}} {scale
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
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads {
  ^bb0(%score: tensor<f32>, %sees: tensor<i1>):
    %never = quip.constant dense<0xFF800000> : tensor<f32>
    %changed = quip.select %sees, %score, %never : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// The mask stays a formula of two vectors of positions and one of padding.
// CHECK-LABEL: @causal_and_padded
// CHECK: quip.attention {{.*}} with
// CHECK-NEXT: ^bb0(%{{.*}}: tensor<f32>, %{{.*}}: tensor<i64>, %{{.*}}: tensor<i64>, %{{.*}}: tensor<i1>)
// CHECK-NEXT: quip.compare le
// CHECK-NEXT: quip.and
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
  %0 = quip.attention %q, %q, %q with %mask {scale = 0.5} : (!heads, !heads, !heads, !mask) -> !heads {
  ^bb0(%score: tensor<f32>, %sees: tensor<i1>):
    %never = quip.constant dense<0xFF800000> : tensor<f32>
    %changed = quip.select %sees, %score, %never : tensor<f32>
    quip.yield %changed : tensor<f32>
  }
  quip.write @loss, %0 : !heads
  return
}

// CHECK-LABEL: @grouped_queries
// CHECK-NOT: quip.broadcast
// CHECK: quip.attention {{.*}} (tensor<2x3x4x8xbf16>, tensor<2x3x2x8xbf16>, tensor<2x3x2x8xbf16>)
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
// CHECK: quip.attention {{.*}} (tensor<2x3x4x8xbf16>, tensor<2x3x4x8xbf16>, tensor<2x3x4x8xbf16>)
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

// A row that is all hidden gives NaN, as its softmax would.
// CHECK-LABEL: @spelled_out
// CHECK-NOT: quip.matmul
// CHECK: quip.attention {{.*}} with %{{.*}} {blind_is_nan, scale = 2.500000e-01
// CHECK-NEXT: ^bb0(%[[SCORE:.*]]: tensor<f32>, %[[SEES:.*]]: tensor<i1>)
// CHECK: quip.select %[[SEES]], %[[SCORE]],
// CHECK-NOT: quip.softmax
func.func @spelled_out() attributes {quip.per_micro_batch} {
  %x = quip.read @matrices : !matrices
  %keys = quip.transpose %x [0, 2, 1] : !matrices -> tensor<8x8x3xbf16>
  %products = quip.matmul %x, %keys : (!matrices, tensor<8x8x3xbf16>) -> tensor<8x3x3xbf16>
  %heads = quip.reshape %products : tensor<8x3x3xbf16> -> tensor<2x4x3x3xbf16>
  %wide = quip.convert %heads : tensor<2x4x3x3xbf16> -> !scores
  %four = quip.constant dense<4.0> : !scores
  %scaled = quip.div %wide, %four : !scores
  %padding = quip.read @padding : tensor<2x1x1x3xi1>
  %valid = quip.broadcast %padding : tensor<2x1x1x3xi1> -> !mask
  %low = quip.constant dense<0xFF800000> : !scores
  %masked = quip.select %valid, %scaled, %low : !scores
  %weights = quip.softmax %masked : !scores
  %narrow = quip.convert %weights : !scores -> tensor<2x4x3x3xbf16>
  %rows = quip.reshape %narrow : tensor<2x4x3x3xbf16> -> tensor<8x3x3xbf16>
  %mixed = quip.matmul %rows, %x : (tensor<8x3x3xbf16>, !matrices) -> !matrices
  quip.write @result, %mixed : !matrices
  %q = quip.read @q : !heads
  quip.write @loss, %q : !heads
  return
}

// What no provider runs stays as it was.
// CHECK-LABEL: @train
// CHECK-NOT: quip.attention
// CHECK: quip.softmax
!wide = tensor<8x3x8xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %narrow = quip.read @matrices : !matrices
  %x = quip.convert %narrow : !matrices -> !wide
  %keys = quip.transpose %x [0, 2, 1] : !wide -> tensor<8x8x3xf32>
  %products = quip.matmul %x, %keys : (!wide, tensor<8x8x3xf32>) -> tensor<8x3x3xf32>
  %weights = quip.softmax %products : tensor<8x3x3xf32>
  %mixed = quip.matmul %weights, %x : (tensor<8x3x3xf32>, !wide) -> !wide
  %result = quip.convert %mixed : !wide -> !matrices
  quip.write @result, %result : !matrices
  %q = quip.read @q : !heads
  quip.write @loss, %q : !heads
  return
}
