// RUN: quipc-opt %s --split-input-file --quip-chunk-head | FileCheck %s
// RUN: quipc-opt %s --split-input-file --quip-chunk-head=chunk-bytes=10000000 --quip-simplify \
// RUN:   --quip-differentiate --quip-simplify | FileCheck %s --check-prefix=CHUNKS

// CHECK:     quip.sort_rows {{.*}} into 2
// CHECK:     %[[LOGITS:.*]] = quip.grouped_matmul {{.*}} transposed by {{.*}} -> tensor<1024x8192xbf16>
// CHECK:     quip.live_rows %[[LOGITS]]
// CHECK-NOT: quip.matmul

// Rows move by gathers in both passes, and the chunks add up the head's gradient in f32.
// CHUNKS:     quip.head_chunks = 2
// CHUNKS-NOT: quip.scatter_add
// CHUNKS:     %[[TOTAL:.*]] = quip.grouped_outer {{.*}} -> tensor<8192x8xf32>
// CHUNKS:     %[[HEAD:.*]] = quip.grouped_outer {{.*}} plus %[[TOTAL]]
// CHUNKS-NOT: quip.scatter_add
// CHUNKS:     quip.write @w.gradient, %[[HEAD]]
quip.state @x parameter : tensor<1024x8xbf16>
quip.state @w parameter : tensor<8192x8xbf16>
quip.state @labels input : tensor<1024xi64>
quip.state @valid input : tensor<1024xi1>
quip.state @loss loss : tensor<1xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<1024x8xbf16>
  %w = quip.read @w : tensor<8192x8xbf16>
  %labels = quip.read @labels : tensor<1024xi64>
  %valid = quip.read @valid : tensor<1024xi1>
  %t = quip.transpose %w [1, 0] : tensor<8192x8xbf16> -> tensor<8x8192xbf16>
  %product = quip.matmul %x, %t : (tensor<1024x8xbf16>, tensor<8x8192xbf16>) -> tensor<1024x8192xbf16>
  %logits = quip.convert %product : tensor<1024x8192xbf16> -> tensor<1024x8192xf32>
  %losses = quip.cross_entropy %logits, %labels : (tensor<1024x8192xf32>, tensor<1024xi64>) -> tensor<1024xf32>
  %zeros = quip.constant dense<0.0> : tensor<1024xf32>
  %kept = quip.select %valid, %losses, %zeros : tensor<1024xf32>
  %loss = quip.reduce sum %kept [0] : tensor<1024xf32> -> tensor<1xf32>
  quip.write @loss, %loss : tensor<1xf32>
  return
}

// -----

// The gradient of a learned temperature would sum over all rows.
// CHECK-LABEL: quip.state @temperature
// CHECK-NOT:   quip.sort_rows
// CHECK:       quip.matmul
quip.state @temperature parameter : tensor<1x1xf32>
quip.state @x input : tensor<1024x8xbf16>
quip.state @w parameter : tensor<8x8192xbf16>
quip.state @labels input : tensor<1024xi64>
quip.state @valid input : tensor<1024xi1>
quip.state @loss loss : tensor<1xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<1024x8xbf16>
  %w = quip.read @w : tensor<8x8192xbf16>
  %labels = quip.read @labels : tensor<1024xi64>
  %valid = quip.read @valid : tensor<1024xi1>
  %temperature = quip.read @temperature : tensor<1x1xf32>
  %product = quip.matmul %x, %w : (tensor<1024x8xbf16>, tensor<8x8192xbf16>) -> tensor<1024x8192xbf16>
  %wide = quip.convert %product : tensor<1024x8192xbf16> -> tensor<1024x8192xf32>
  %spread = quip.broadcast %temperature : tensor<1x1xf32> -> tensor<1024x8192xf32>
  %logits = quip.div %wide, %spread : tensor<1024x8192xf32>
  %losses = quip.cross_entropy %logits, %labels : (tensor<1024x8192xf32>, tensor<1024xi64>) -> tensor<1024xf32>
  %zeros = quip.constant dense<0.0> : tensor<1024xf32>
  %kept = quip.select %valid, %losses, %zeros : tensor<1024xf32>
  %loss = quip.reduce sum %kept [0] : tensor<1024xf32> -> tensor<1xf32>
  quip.write @loss, %loss : tensor<1xf32>
  return
}
