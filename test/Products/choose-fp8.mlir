// RUN: quipc-opt %s --quip-choose-fp8 --split-input-file --verify-diagnostics | FileCheck %s

!rows = tensor<8x128xbf16>
!square = tensor<128x128xbf16>

// The layer is marked. Its adapter shares the saved input, and the head is left alone.
// CHECK: quip.fp8_weights = [#quip.weight<name = "layer", shape = [128, 128]>]
// CHECK-LABEL: func.func @train
// CHECK: %[[X:.*]] = quip.tanh
// CHECK: %[[MARKED:.*]] = quip.fp8_operand %[[X]]
// CHECK: %[[W:.*]] = quip.fp8_operand weight
// CHECK: %[[T:.*]] = quip.transpose %[[W]]
// CHECK: quip.matmul %[[MARKED]], %[[T]]
// CHECK: %[[SAVED:.*]] = quip.saved_in_fp8 %[[X]]
// CHECK: quip.matmul %[[SAVED]]
// CHECK-NOT: fp8_operand
// CHECK-LABEL: func.func @eval
// CHECK-NOT: fp8_operand
module attributes {quip.precision = #quip.precision<fp8>} {
  quip.state @x input : !rows
  quip.state @layer frozen : !square
  quip.state @down parameter : tensor<128x4xbf16>
  quip.state @up parameter : tensor<4x128xbf16>
  quip.state @head parameter : !square
  quip.state @loss loss : !rows
  func.func @train() attributes {quip.per_micro_batch} {
    %0 = quip.read @x : !rows
    %x = quip.tanh %0 : !rows
    %w = quip.read @layer : !square
    %t = quip.transpose %w [1, 0] : !square -> !square
    %base = quip.matmul %x, %t : (!rows, !square) -> !rows
    %down = quip.read @down : tensor<128x4xbf16>
    %up = quip.read @up : tensor<4x128xbf16>
    %thin = quip.matmul %x, %down : (!rows, tensor<128x4xbf16>) -> tensor<8x4xbf16>
    %update = quip.matmul %thin, %up : (tensor<8x4xbf16>, tensor<4x128xbf16>) -> !rows
    %y = quip.add %base, %update : !rows
    %head = quip.read @head : !square
    %logits = quip.matmul %y, %head : (!rows, !square) -> !rows
    quip.write @loss, %logits : !rows
    return
  }
  func.func @eval() attributes {quip.per_micro_batch} {
    %x = quip.read @x : !rows
    %w = quip.read @layer : !square
    %y = quip.matmul %x, %w : (!rows, !square) -> !rows
    %logits = quip.matmul %y, %w : (!rows, !square) -> !rows
    quip.write @loss, %logits : !rows
    return
  }
}

// -----

// expected-error@unknown {{the A100 has no FP8}}
module attributes {quip.precision = #quip.precision<fp8>, quip.target = #quip.target<card = "A100">} {}
