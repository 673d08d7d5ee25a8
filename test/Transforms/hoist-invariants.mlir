// RUN: quipc-opt %s --quip-hoist-invariants | FileCheck %s

quip.state @base frozen : tensor<4x4xf32>
quip.state @narrow frozen : tensor<4x4xbf16>
quip.state @angles frozen : tensor<1x4xf32>
quip.state @w parameter : tensor<4x4xf32>
quip.state @running buffer : tensor<4x4xf32>
quip.state @x input : tensor<4x4xbf16>
quip.state @loss loss : tensor<4x4xf32>

// CHECK: quip.program "refresh" [@compute_invariants]
quip.program "refresh" []

// CHECK-LABEL: func.func @train
// CHECK: %[[CAST:.*]] = quip.read @[[CAST_STATE:invariant.*]] : tensor<4x4xbf16>
// CHECK-NEXT: quip.transpose %[[CAST]]
// CHECK: %[[TABLE:.*]] = quip.read @[[TABLE_STATE:invariant.*]] : tensor<1x4xf32>
// CHECK-NEXT: quip.broadcast %[[TABLE]]
// Cheap work is not worth its memory, and parameters and buffers change.
// CHECK: quip.read @narrow
// CHECK-NEXT: quip.convert
// CHECK-NEXT: quip.neg
// CHECK: quip.read @w
// CHECK-NEXT: quip.exp
// CHECK: quip.read @running
// CHECK-NEXT: quip.log
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<4x4xbf16>
  %base = quip.read @base : tensor<4x4xf32>
  %cast = quip.convert %base : tensor<4x4xf32> -> tensor<4x4xbf16>
  %turned = quip.transpose %cast [1, 0] : tensor<4x4xbf16> -> tensor<4x4xbf16>
  %0 = quip.matmul %x, %turned : (tensor<4x4xbf16>, tensor<4x4xbf16>) -> tensor<4x4xf32>
  %angles = quip.read @angles : tensor<1x4xf32>
  %table = quip.cos %angles : tensor<1x4xf32>
  %spread = quip.broadcast %table : tensor<1x4xf32> -> tensor<4x4xf32>
  %1 = quip.mul %0, %spread : tensor<4x4xf32>
  %narrow = quip.read @narrow : tensor<4x4xbf16>
  %wide = quip.convert %narrow : tensor<4x4xbf16> -> tensor<4x4xf32>
  %negated = quip.neg %wide : tensor<4x4xf32>
  %2 = quip.mul %1, %negated : tensor<4x4xf32>
  %w = quip.read @w : tensor<4x4xf32>
  %grown = quip.exp %w : tensor<4x4xf32>
  %3 = quip.mul %2, %grown : tensor<4x4xf32>
  %running = quip.read @running : tensor<4x4xf32>
  %shrunk = quip.log %running : tensor<4x4xf32>
  %4 = quip.mul %3, %shrunk : tensor<4x4xf32>
  quip.write @loss, %4 : tensor<4x4xf32>
  return
}

// CHECK-LABEL: func.func @eval
// CHECK-NOT: quip.convert
// CHECK: quip.read @[[CAST_STATE]]
func.func @eval() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<4x4xbf16>
  %base = quip.read @base : tensor<4x4xf32>
  %cast = quip.convert %base : tensor<4x4xf32> -> tensor<4x4xbf16>
  %0 = quip.matmul %x, %cast : (tensor<4x4xbf16>, tensor<4x4xbf16>) -> tensor<4x4xf32>
  quip.write @loss, %0 : tensor<4x4xf32>
  return
}

// CHECK-LABEL: func.func @compute_invariants
// CHECK-NEXT: quip.read @base
// CHECK-NEXT: %[[CAST:.*]] = quip.convert
// CHECK-NEXT: quip.write @[[CAST_STATE]], %[[CAST]]
// CHECK-NEXT: quip.read @angles
// CHECK-NEXT: %[[TABLE:.*]] = quip.cos
// CHECK-NEXT: quip.write @[[TABLE_STATE]], %[[TABLE]]
// CHECK-NEXT: return
