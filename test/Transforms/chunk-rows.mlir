// RUN: quipc-opt %s --split-input-file --quip-chunk-rows=chunk-bytes=65536 | FileCheck %s

// The adapter's second product and its sum stay in the chunk. The residual sum does not.
// CHECK:     quip.row_chunks = 2
// CHECK-NOT: tensor<1024x64x
// CHECK:     quip.broadcast {{.*}} -> tensor<512x64xbf16>
// CHECK:     quip.tanh {{.*}} tensor<512x64xbf16>
// CHECK:     %[[FIRST:.*]] = quip.add {{.*}} tensor<512x16xbf16>
// CHECK:     quip.tanh {{.*}} tensor<512x64xbf16>
// CHECK:     %[[SECOND:.*]] = quip.add {{.*}} tensor<512x16xbf16>
// CHECK:     quip.concat %[[FIRST]], %[[SECOND]] dim 0
// CHECK-NEXT: quip.add {{.*}} tensor<1024x16xbf16>
quip.state @x input : tensor<1024x16xbf16>
quip.state @up parameter : tensor<16x64xbf16>
quip.state @bias parameter : tensor<1x64xbf16>
quip.state @down parameter : tensor<64x16xbf16>
quip.state @a parameter : tensor<64x2xbf16>
quip.state @b parameter : tensor<2x16xbf16>
quip.state @loss loss : tensor<1024x16xbf16>
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<1024x16xbf16>
  %up = quip.read @up : tensor<16x64xbf16>
  %bias = quip.read @bias : tensor<1x64xbf16>
  %down = quip.read @down : tensor<64x16xbf16>
  %a = quip.read @a : tensor<64x2xbf16>
  %b = quip.read @b : tensor<2x16xbf16>
  %rows = quip.broadcast %bias : tensor<1x64xbf16> -> tensor<1024x64xbf16>
  %wide = quip.matmul %x, %up plus %rows
      : (tensor<1024x16xbf16>, tensor<16x64xbf16>, tensor<1024x64xbf16>) -> tensor<1024x64xbf16>
  %gated = quip.tanh %wide : tensor<1024x64xbf16>
  %base = quip.matmul %gated, %down : (tensor<1024x64xbf16>, tensor<64x16xbf16>) -> tensor<1024x16xbf16>
  %low = quip.matmul %gated, %a : (tensor<1024x64xbf16>, tensor<64x2xbf16>) -> tensor<1024x2xbf16>
  %adapter = quip.matmul %low, %b : (tensor<1024x2xbf16>, tensor<2x16xbf16>) -> tensor<1024x16xbf16>
  %y = quip.add %base, %adapter : tensor<1024x16xbf16>
  %stream = quip.add %x, %y : tensor<1024x16xbf16>
  quip.write @loss, %stream : tensor<1024x16xbf16>
  return
}

// -----

// A mean over the rows, as a batch norm takes, needs the wide value whole.
// CHECK-NOT: row_chunks
// CHECK:     quip.matmul {{.*}} -> tensor<1024x64xf32>
// CHECK-NOT: quip.concat
// CHECK:     return
quip.state @x input : tensor<1024x16xf32>
quip.state @up parameter : tensor<16x64xf32>
quip.state @loss loss : tensor<1x64xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<1024x16xf32>
  %up = quip.read @up : tensor<16x64xf32>
  %wide = quip.matmul %x, %up : (tensor<1024x16xf32>, tensor<16x64xf32>) -> tensor<1024x64xf32>
  %mean = quip.reduce mean %wide [0] : tensor<1024x64xf32> -> tensor<1x64xf32>
  quip.write @loss, %mean : tensor<1x64xf32>
  return
}

// -----

// Nor can a chunk wait for what all rows give.
// CHECK-NOT: row_chunks
// CHECK:     quip.matmul {{.*}} -> tensor<1024x64xf32>
// CHECK-NOT: quip.concat
quip.state @x input : tensor<1024x16xf32>
quip.state @up parameter : tensor<16x64xf32>
quip.state @loss loss : tensor<1024x1xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<1024x16xf32>
  %up = quip.read @up : tensor<16x64xf32>
  %wide = quip.matmul %x, %up : (tensor<1024x16xf32>, tensor<16x64xf32>) -> tensor<1024x64xf32>
  %rows = quip.reduce max %wide [1] : tensor<1024x64xf32> -> tensor<1024x1xf32>
  %most = quip.reduce max %rows [0] : tensor<1024x1xf32> -> tensor<1x1xf32>
  %all = quip.broadcast %most : tensor<1x1xf32> -> tensor<1024x64xf32>
  %scaled = quip.div %wide, %all : tensor<1024x64xf32>
  %sums = quip.reduce sum %scaled [1] : tensor<1024x64xf32> -> tensor<1024x1xf32>
  quip.write @loss, %sums : tensor<1024x1xf32>
  return
}
