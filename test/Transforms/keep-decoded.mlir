// RUN: quipc-opt %s --quip-hoist-invariants --quip-choose-roots | FileCheck %s --check-prefix=NONE
// RUN: quipc-opt %s --quip-hoist-invariants=decoded-bytes=6143 | FileCheck %s --check-prefixes=SOME,KEPT
// RUN: quipc-opt %s --quip-hoist-invariants=decoded-bytes=6144 | FileCheck %s --check-prefixes=ALL,KEPT

// NONE: quip.decoded_bytes = 0
// SOME: quip.decoded_bytes = 4096
// ALL: quip.decoded_bytes = 6144

quip.state @codes frozen : tensor<32x2xi64>
quip.state @plain frozen : tensor<16x2xi64>
quip.state @x input : tensor<4x64xbf16>
quip.state @loss loss : tensor<4x16xbf16>
quip.program "refresh" []

// Each product has a decode of its own, just before it.
// NONE-LABEL: func.func @train
// NONE: %[[FORWARD:.*]] = quip.decode {{.*}} {quip.root}
// NONE-NEXT: quip.transpose %[[FORWARD]]
// NONE-NEXT: quip.matmul
// NONE: %[[BACKWARD:.*]] = quip.decode {{.*}} {quip.root}
// NONE-NEXT: quip.matmul %{{.*}}, %[[BACKWARD]]

// The weight that saves transforms comes first, and serves both directions.
// KEPT-LABEL: func.func @train
// KEPT-NEXT: %[[X:.*]] = quip.read @x
// KEPT-NEXT: %[[M:.*]] = quip.read @[[STATE:decoded.*]] : tensor<64x32xbf16>
// KEPT-NEXT: %[[Y:.*]] = quip.matmul %[[X]], %[[M]]
// KEPT-NEXT: %[[G:.*]] = quip.neg %[[Y]]
// KEPT-NEXT: %[[AGAIN:.*]] = quip.read @[[STATE]]
// KEPT-NEXT: %[[TRANSPOSED:.*]] = quip.transpose %[[AGAIN]]
// KEPT-NEXT: quip.matmul %[[G]], %[[TRANSPOSED]]
// KEPT-NOT: quip.hadamard
// SOME: quip.decode
// ALL: quip.read @decoded{{.*}} : tensor<16x64xbf16>

// KEPT-LABEL: func.func @decode_weights
// KEPT: %[[W:.*]] = quip.decode {{.*}} -> tensor<32x64xf32>
// KEPT-NEXT: %[[ROWS:.*]] = quip.hadamard %[[W]]
// KEPT-NEXT: %[[TURNED:.*]] = quip.transpose %[[ROWS]]
// KEPT-NEXT: %[[BOTH:.*]] = quip.hadamard %[[TURNED]]
// KEPT-NEXT: %[[ROUNDED:.*]] = quip.convert %[[BOTH]]
// KEPT-NEXT: quip.write @[[STATE]], %[[ROUNDED]]
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<4x64xbf16>
  %codes = quip.read @codes : tensor<32x2xi64>
  %w = quip.decode "e8p12" [] (%codes) : (tensor<32x2xi64>) -> tensor<32x64xbf16>
  %wt = quip.transpose %w [1, 0] : tensor<32x64xbf16> -> tensor<64x32xbf16>
  %0 = quip.hadamard transposed %x : tensor<4x64xbf16>
  %1 = quip.matmul %0, %wt : (tensor<4x64xbf16>, tensor<64x32xbf16>) -> tensor<4x32xbf16>
  %y = quip.hadamard %1 : tensor<4x32xbf16>
  %g = quip.neg %y : tensor<4x32xbf16>
  %2 = quip.hadamard transposed %g : tensor<4x32xbf16>
  %3 = quip.matmul %2, %w : (tensor<4x32xbf16>, tensor<32x64xbf16>) -> tensor<4x64xbf16>
  %h = quip.hadamard %3 : tensor<4x64xbf16>
  %plain = quip.read @plain : tensor<16x2xi64>
  %v = quip.decode "e8p12" [] (%plain) : (tensor<16x2xi64>) -> tensor<16x64xbf16>
  %vt = quip.transpose %v [1, 0] : tensor<16x64xbf16> -> tensor<64x16xbf16>
  %loss = quip.matmul %h, %vt : (tensor<4x64xbf16>, tensor<64x16xbf16>) -> tensor<4x16xbf16>
  quip.write @loss, %loss : tensor<4x16xbf16>
  return
}
