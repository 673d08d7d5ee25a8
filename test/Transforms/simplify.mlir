// RUN: quipc-opt %s --quip-simplify | FileCheck %s

quip.state @total gradient : tensor<4x4xf32>
quip.state @narrow_total internal : tensor<4x4xbf16>

// CHECK-LABEL: @repeated_and_dead_work
// CHECK-NEXT: %[[EXP:.*]] = quip.exp
// CHECK-NEXT: quip.add %[[EXP]], %[[EXP]]
// CHECK-NEXT: return
func.func @repeated_and_dead_work(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = quip.exp %x : tensor<4xf32>
  %dead = quip.sin %x : tensor<4xf32>
  %1 = quip.exp %x : tensor<4xf32>
  %2 = quip.add %0, %1 : tensor<4xf32>
  return %2 : tensor<4xf32>
}

// CHECK-LABEL: @dropouts_differ
// CHECK-COUNT-2: quip.dropout
func.func @dropouts_differ(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = quip.dropout %x {probability = 0.5, stream = 0 : si64} : tensor<4xf32>
  %1 = quip.dropout %x {probability = 0.5, stream = 1 : si64} : tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}

// Only the first mask hides nothing.
// CHECK-LABEL: @masks
// CHECK-NOT: compare le
// CHECK: quip.compare lt
// CHECK: %[[MASKED:.*]] = quip.select
// CHECK: return %arg0, %[[MASKED]]
func.func @masks(%x: tensor<4xf32>, %y: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %positions = quip.iota : tensor<4xi64>
  %three = quip.constant dense<3> : tensor<4xi64>
  %all = quip.compare le %positions, %three : tensor<4xi64>
  %most = quip.compare lt %positions, %three : tensor<4xi64>
  %0 = quip.select %all, %x, %y : tensor<4xf32>
  %1 = quip.select %most, %x, %y : tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: @gathers
// CHECK: quip.slice %arg0 dim 0 from 2 step 2 : tensor<7xf32> -> tensor<3xf32>
// CHECK: quip.gather %arg1
// CHECK: quip.gather %arg0
// CHECK: quip.slice %arg0 dim 0 from 2 step 1 : tensor<7xf32> -> tensor<1xf32>
// CHECK-NEXT: quip.broadcast
func.func @gathers(%x: tensor<7xf32>, %short: tensor<6xf32>) -> (tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>) {
  %positions = quip.iota : tensor<3xi64>
  %two = quip.constant dense<2> : tensor<3xi64>
  %even = quip.mul %positions, %two : tensor<3xi64>
  %rising = quip.add %even, %two : tensor<3xi64>
  %falling = quip.sub %two, %positions : tensor<3xi64>
  %spaced = quip.gather %x[%rising] dim 0 : (tensor<7xf32>, tensor<3xi64>) -> tensor<3xf32>
  %clamped = quip.gather %short[%rising] dim 0 : (tensor<6xf32>, tensor<3xi64>) -> tensor<3xf32>
  %reversed = quip.gather %x[%falling] dim 0 : (tensor<7xf32>, tensor<3xi64>) -> tensor<3xf32>
  %repeated = quip.gather %x[%two] dim 0 : (tensor<7xf32>, tensor<3xi64>) -> tensor<3xf32>
  return %spaced, %clamped, %reversed, %repeated : tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>
}

// CHECK-LABEL: @views_share_a_cast
// CHECK-NEXT: %[[CAST:.*]] = quip.convert %arg0
// CHECK-NEXT: quip.transpose %[[CAST]]
// CHECK-NEXT: quip.reshape %[[CAST]]
// CHECK-NEXT: return
func.func @views_share_a_cast(%w: tensor<2x3xf32>) -> (tensor<3x2xbf16>, tensor<6xbf16>) {
  %turned = quip.transpose %w [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  %0 = quip.convert %turned : tensor<3x2xf32> -> tensor<3x2xbf16>
  %flat = quip.reshape %w : tensor<2x3xf32> -> tensor<6xf32>
  %1 = quip.convert %flat : tensor<6xf32> -> tensor<6xbf16>
  return %0, %1 : tensor<3x2xbf16>, tensor<6xbf16>
}

// CHECK-LABEL: @transposed_product
// CHECK-DAG: %[[A:.*]] = quip.transpose %arg0
// CHECK-DAG: %[[B:.*]] = quip.transpose %arg1
// CHECK: %[[PRODUCT:.*]] = quip.matmul %[[B]], %[[A]] {{.*}} -> tensor<4x4xf32>
// CHECK-NEXT: return %[[PRODUCT]]
func.func @transposed_product(%a: tensor<4x4xbf16>, %b: tensor<4x4xbf16>) -> tensor<4x4xf32> {
  %0 = quip.matmul %a, %b : (tensor<4x4xbf16>, tensor<4x4xbf16>) -> tensor<4x4xf32>
  %1 = quip.transpose %0 [1, 0] : tensor<4x4xf32> -> tensor<4x4xf32>
  return %1 : tensor<4x4xf32>
}

// CHECK-LABEL: @shared_product_is_not_repeated
// CHECK-NEXT: quip.matmul %arg0, %arg0
// CHECK-NOT: quip.matmul
func.func @shared_product_is_not_repeated(%a: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %0 = quip.matmul %a, %a : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = quip.transpose %0 [1, 0] : tensor<4x4xf32> -> tensor<4x4xf32>
  return %0, %1 : tensor<4x4xf32>, tensor<4x4xf32>
}

// A tied weight's gradient: a product and a scatter, both into the running total.
// CHECK-LABEL: @running_total
// CHECK: %[[TOTAL:.*]] = quip.read @total
// CHECK-NEXT: %[[PRODUCT:.*]] = quip.matmul %arg0, %arg0 plus %[[TOTAL]]
// CHECK-NEXT: quip.scatter_add %[[PRODUCT]][
// CHECK-NEXT: return
func.func @running_total(%a: tensor<4x4xf32>, %i: tensor<4x4xi64>) -> tensor<4x4xf32> {
  %zero = quip.constant dense<0.0> : tensor<4x4xf32>
  %total = quip.read @total : tensor<4x4xf32>
  %product = quip.matmul %a, %a : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %0 = quip.add %total, %product : tensor<4x4xf32>
  %scatter = quip.scatter_add %zero[%i], %a dim 0 : (tensor<4x4xf32>, tensor<4x4xi64>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = quip.add %0, %scatter : tensor<4x4xf32>
  return %1 : tensor<4x4xf32>
}

// It would round once instead of twice.
// CHECK-LABEL: @narrow_product_takes_no_addend
// CHECK-NOT: plus
// CHECK: quip.add
func.func @narrow_product_takes_no_addend(%a: tensor<4x4xbf16>) -> tensor<4x4xbf16> {
  %total = quip.read @narrow_total : tensor<4x4xbf16>
  %product = quip.matmul %a, %a : (tensor<4x4xbf16>, tensor<4x4xbf16>) -> tensor<4x4xbf16>
  %0 = quip.add %total, %product : tensor<4x4xbf16>
  return %0 : tensor<4x4xbf16>
}

// The gradients of two slices.
// CHECK-LABEL: @padded_sums
// CHECK: %[[GAP:.*]] = quip.constant dense<0.000000e+00> : tensor<1xf32>
// CHECK: %[[JOINED:.*]] = quip.concat %arg0, %[[GAP]], %arg1
// CHECK: %[[OVERLAPPING:.*]] = quip.add
// CHECK: return %[[JOINED]], %[[OVERLAPPING]]
func.func @padded_sums(%a: tensor<2xf32>, %b: tensor<2xf32>, %long: tensor<3xf32>) -> (tensor<5xf32>, tensor<5xf32>) {
  %three = quip.constant dense<0.0> : tensor<3xf32>
  %two = quip.constant dense<0.0> : tensor<2xf32>
  %head = quip.concat %a, %three dim 0 : tensor<2xf32>, tensor<3xf32> -> tensor<5xf32>
  %tail = quip.concat %three, %b dim 0 : tensor<3xf32>, tensor<2xf32> -> tensor<5xf32>
  %0 = quip.add %tail, %head : tensor<5xf32>
  %long_head = quip.concat %long, %two dim 0 : tensor<3xf32>, tensor<2xf32> -> tensor<5xf32>
  %long_tail = quip.concat %two, %long dim 0 : tensor<2xf32>, tensor<3xf32> -> tensor<5xf32>
  %1 = quip.add %long_head, %long_tail : tensor<5xf32>
  return %0, %1 : tensor<5xf32>, tensor<5xf32>
}

// CHECK-LABEL: @tanh_gate
// CHECK-NOT: quip.tanh
// CHECK: %[[X:.*]] = quip.convert %arg0
// CHECK-NOT: quip.tanh
// CHECK: %[[GATE:.*]] = quip.sigmoid
// CHECK-NEXT: quip.mul %[[X]], %[[GATE]]
// CHECK-NEXT: quip.convert
// CHECK-NEXT: return
func.func @tanh_gate(%x: tensor<4xbf16>) -> tensor<4xbf16> {
  %half = quip.constant dense<0.5> : tensor<4xbf16>
  %quarter = quip.constant dense<0.25> : tensor<4xbf16>
  %one = quip.constant dense<1.0> : tensor<4xbf16>
  %two = quip.constant dense<2.0> : tensor<4xbf16>
  %square = quip.mul %x, %x : tensor<4xbf16>
  %cube = quip.mul %square, %x : tensor<4xbf16>
  %term = quip.mul %cube, %quarter : tensor<4xbf16>
  %sum = quip.add %x, %term : tensor<4xbf16>
  %q = quip.mul %sum, %two : tensor<4xbf16>
  %tanh = quip.tanh %q : tensor<4xbf16>
  %gate = quip.add %one, %tanh : tensor<4xbf16>
  %p = quip.mul %x, %half : tensor<4xbf16>
  %y = quip.mul %p, %gate : tensor<4xbf16>
  return %y : tensor<4xbf16>
}

!heads = tensor<1x4x2x8xbf16>

// Side by side along the length, the second call's gradients stay apart.
// CHECK-LABEL: @head_gradients
// CHECK-NEXT: quip.fused_attention_backward {{.*}} -> tensor<1x4x6x8xbf16>
// CHECK-NEXT: :3 = quip.fused_attention_backward
// CHECK-NEXT: quip.concat
func.func @head_gradients(%q: !heads, %stats: tensor<1x2x4xf32>) -> (tensor<1x4x6x8xbf16>, tensor<1x12x2x8xbf16>) {
  %0:3 = quip.fused_attention_backward %q, %q, %q, %q, %stats, %q {scale = 1.0, dropout = 0.0}
      : (!heads, !heads, !heads, !heads, tensor<1x2x4xf32>, !heads) -> (!heads, !heads, !heads)
  %wide = quip.concat %0#0, %0#1, %0#2 dim 2 : !heads, !heads, !heads -> tensor<1x4x6x8xbf16>
  %1:3 = quip.fused_attention_backward %q, %q, %q, %q, %stats, %q {scale = 2.0, dropout = 0.0}
      : (!heads, !heads, !heads, !heads, tensor<1x2x4xf32>, !heads) -> (!heads, !heads, !heads)
  %long = quip.concat %1#0, %1#1, %1#2 dim 1 : !heads, !heads, !heads -> tensor<1x12x2x8xbf16>
  return %wide, %long : tensor<1x4x6x8xbf16>, tensor<1x12x2x8xbf16>
}

// Only a quotient that is rounded to 16 bits becomes a product.
// CHECK-LABEL: @inverse
// CHECK: quip.constant dense<2.500000e-01>
// CHECK: quip.mul %arg0
// CHECK: quip.div %arg1
func.func @inverse(%x: tensor<4xf32>, %y: tensor<4xf32>) -> (tensor<4xbf16>, tensor<4xf32>) {
  %four = quip.constant dense<4.0> : tensor<4xf32>
  %wide = quip.div %x, %four : tensor<4xf32>
  %narrow = quip.convert %wide : tensor<4xf32> -> tensor<4xbf16>
  %exact = quip.div %y, %four : tensor<4xf32>
  return %narrow, %exact : tensor<4xbf16>, tensor<4xf32>
}
