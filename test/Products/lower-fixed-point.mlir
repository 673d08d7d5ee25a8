// RUN: quipc-opt %s --split-input-file --quip-lower-fixed-point | FileCheck %s

!x = tensor<4096x2048xbf16>
!y = tensor<4096x4096xbf16>
!w = tensor<4096x2048xbf16>
!codes = tensor<4096x64xi64>

// The backward product sums the other way, so it has the transposed levels and offsets of its own.
// CHECK-LABEL: func.func @train
// CHECK: %[[HIGH:.*]] = quip.byte 1 of %[[COUNTED:[0-9]+]]
// CHECK: %[[LOW:.*]] = quip.byte 0 of %[[COUNTED]]
// CHECK: %[[LEVELS:.*]] = quip.decode_fp8 "e8p12" {{.*}}offset = 2.75{{.*}} -> tensor<4096x2048xf8E4M3FN>
// CHECK: quip.fixed_matmul %[[HIGH]] : %[[LOW]], %[[LEVELS]] {{.*}} tensor<4096x1xi32>
// CHECK: quip.decode_fp8 transposed {{.*}} -> tensor<2048x4096xf8E4M3FN>
// CHECK: quip.fixed_matmul {{.*}} tensor<1x2048xi32>
// Rows without a transform may have outliers, and few rows do not fill the GPU.
// CHECK-COUNT-2: quip.matmul
// CHECK-LABEL: func.func @sum_weights
// CHECK-COUNT-2: quip.reduce sum
module attributes {quip.target = #quip.target<card = "H100">} {
  quip.state @x input : !x
  quip.state @codes frozen : !codes
  quip.state @loss loss : !x
  quip.state @plain internal : !y
  quip.state @few internal : tensor<256x4096xbf16>
  func.func @train() attributes {quip.per_micro_batch} {
    %x = quip.read @x : !x
    %codes = quip.read @codes : !codes
    %w = quip.decode "e8p12" [] (%codes) : (!codes) -> !w
    %t = quip.transpose %w [1, 0] : !w -> tensor<2048x4096xbf16>
    %0 = quip.hadamard %x : !x
    %y = quip.matmul %0, %t : (!x, tensor<2048x4096xbf16>) -> !y
    %1 = quip.hadamard %y : !y
    %dx = quip.matmul %1, %w : (!y, !w) -> !x
    %plain = quip.matmul %x, %t : (!x, tensor<2048x4096xbf16>) -> !y
    %3 = quip.read @some : tensor<256x2048xbf16>
    %4 = quip.hadamard %3 : tensor<256x2048xbf16>
    %few = quip.matmul %4, %t : (tensor<256x2048xbf16>, tensor<2048x4096xbf16>) -> tensor<256x4096xbf16>
    quip.write @loss, %dx : !x
    quip.write @plain, %plain : !y
    quip.write @few, %few : tensor<256x4096xbf16>
    return
  }
  quip.state @some input : tensor<256x2048xbf16>
  quip.program "refresh" []
}
