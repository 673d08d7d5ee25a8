// RUN: quipc-opt %s --split-input-file --quip-chunk-head=chunk-bytes=1600 | FileCheck %s
// RUN: quipc-opt %s --split-input-file --quip-chunk-head=chunk-bytes=1600 --quip-simplify \
// RUN:   --quip-differentiate --quip-simplify | FileCheck %s --check-prefix=BACKWARD
// RUN: quipc-opt %s --split-input-file --quip-chunk-head | FileCheck %s --check-prefix=FREE

// Rows are dropped before the product, and the last chunk is shorter.
// CHECK:     quip.head_chunks = 2
// CHECK-NOT: tensor<12x100x
// CHECK:     quip.slice {{.*}} -> tensor<2x5x4xbf16>
// CHECK:     quip.matmul {{.*}} -> tensor<8x100xbf16>
// CHECK:     quip.cross_entropy {{.*}} -> tensor<8xf32>
// CHECK:     quip.matmul {{.*}} -> tensor<2x100xbf16>
// CHECK:     quip.cross_entropy {{.*}} -> tensor<2xf32>
// CHECK:     quip.concat
// CHECK-NOT: quip.matmul

// The head's gradient accumulates in f32, and the input's chunks are joined, not added.
// BACKWARD:     %[[TOTAL:.*]] = quip.matmul {{.*}} -> tensor<4x100xf32>
// BACKWARD:     %[[HEAD:.*]] = quip.matmul {{.*}} plus %[[TOTAL]] {{.*}} -> tensor<4x100xf32>
// BACKWARD:     quip.concat {{.*}} tensor<8x4xbf16>, tensor<2x4xbf16> -> tensor<10x4xbf16>
// BACKWARD:     quip.write @w.gradient, %[[HEAD]]
quip.state @x parameter : tensor<12x4xbf16>
quip.state @w parameter : tensor<4x100xbf16>
quip.state @labels input : tensor<10xi64>
quip.state @loss loss : tensor<1xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<12x4xbf16>
  %w = quip.read @w : tensor<4x100xbf16>
  %labels = quip.read @labels : tensor<10xi64>
  %product = quip.matmul %x, %w : (tensor<12x4xbf16>, tensor<4x100xbf16>) -> tensor<12x100xbf16>
  %wide = quip.convert %product : tensor<12x100xbf16> -> tensor<12x100xf32>
  %logits = quip.reshape %wide : tensor<12x100xf32> -> tensor<2x6x100xf32>
  %shifted = quip.slice %logits dim 1 from 0 step 1 : tensor<2x6x100xf32> -> tensor<2x5x100xf32>
  %rows = quip.reshape %shifted : tensor<2x5x100xf32> -> tensor<10x100xf32>
  %losses = quip.cross_entropy %rows, %labels : (tensor<10x100xf32>, tensor<10xi64>) -> tensor<10xf32>
  %loss = quip.reduce mean %losses [0] : tensor<10xf32> -> tensor<1xf32>
  quip.write @loss, %loss : tensor<1xf32>
  return
}

// -----

// A product whose rows are mixed with each other stays whole.
// CHECK:     quip.head_chunks = 1
// CHECK:     quip.matmul {{.*}} -> tensor<12x100xf32>
// CHECK-NOT: quip.concat
quip.state @x input : tensor<12x4xf32>
quip.state @w parameter : tensor<4x100xf32>
quip.state @loss loss : tensor<1x1xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<12x4xf32>
  %w = quip.read @w : tensor<4x100xf32>
  %product = quip.matmul %x, %w : (tensor<12x4xf32>, tensor<4x100xf32>) -> tensor<12x100xf32>
  %columns = quip.reduce max %product [0] : tensor<12x100xf32> -> tensor<1x100xf32>
  %loss = quip.reduce sum %columns [1] : tensor<1x100xf32> -> tensor<1x1xf32>
  quip.write @loss, %loss : tensor<1x1xf32>
  return
}

// -----

// Without a budget, only a frozen head is chunked, and evenly.
// CHECK-LABEL:  quip.state @frozen
// FREE-LABEL:   quip.read @frozen
// FREE-COUNT-3: quip.matmul {{.*}} -> tensor<2048x262144xbf16>
// FREE-LABEL:   quip.read @trained
// FREE:         quip.matmul {{.*}} -> tensor<6144x262144xbf16>
!x = tensor<6144x64xbf16>
!w = tensor<64x262144xbf16>
!logits = tensor<6144x262144xbf16>
!wide = tensor<6144x262144xf32>
quip.state @x parameter : !x
quip.state @frozen frozen : !w
quip.state @trained parameter : !w
quip.state @loss loss : tensor<6144x1xf32>
func.func @eval() attributes {quip.per_micro_batch} {
  %x = quip.read @x : !x
  %w = quip.read @frozen : !w
  %logits = quip.matmul %x, %w : (!x, !w) -> !logits
  %wide = quip.convert %logits : !logits -> !wide
  %loss = quip.reduce max %wide [1] : !wide -> tensor<6144x1xf32>
  quip.write @loss, %loss : tensor<6144x1xf32>
  return
}
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : !x
  %w = quip.read @trained : !w
  %logits = quip.matmul %x, %w : (!x, !w) -> !logits
  %wide = quip.convert %logits : !logits -> !wide
  %loss = quip.reduce max %wide [1] : !wide -> tensor<6144x1xf32>
  quip.write @loss, %loss : tensor<6144x1xf32>
  return
}
