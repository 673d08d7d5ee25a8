// RUN: quipc-opt %s --quip-schedule | FileCheck %s

quip.state @x input : tensor<4x4xf32>
quip.state @w parameter : tensor<4x64xf32>
quip.state @first gradient : tensor<4x64xf32>
quip.state @second gradient : tensor<4x64xf32>
quip.state @loss loss : tensor<1x1xf32>

// Each branch is finished, its share of the loss included, before the other starts.
// CHECK-LABEL: func @train
// CHECK:      %[[B:.*]] = quip.cos
// CHECK-NEXT: %[[WIDE_B:.*]] = quip.matmul %[[B]]
// CHECK-NEXT: quip.reduce max %[[WIDE_B]]
// CHECK-NEXT: quip.exp %[[WIDE_B]]
// CHECK-NEXT: %[[A:.*]] = quip.sin
// CHECK-NEXT: %[[WIDE_A:.*]] = quip.matmul %[[A]]
// CHECK-NEXT: quip.reduce sum %[[WIDE_A]]
// CHECK-NEXT: quip.add
// CHECK-NEXT: quip.exp %[[WIDE_A]]
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<4x4xf32>
  %w = quip.read @w : tensor<4x64xf32>
  %a = quip.sin %x {quip.root} : tensor<4x4xf32>
  %wideA = quip.matmul %a, %w : (tensor<4x4xf32>, tensor<4x64xf32>) -> tensor<4x64xf32>
  %b = quip.cos %x {quip.root} : tensor<4x4xf32>
  %wideB = quip.matmul %b, %w : (tensor<4x4xf32>, tensor<4x64xf32>) -> tensor<4x64xf32>
  %lossA = quip.reduce sum %wideA [0, 1] : tensor<4x64xf32> -> tensor<1x1xf32>
  %lossB = quip.reduce max %wideB [0, 1] : tensor<4x64xf32> -> tensor<1x1xf32>
  %loss = quip.add %lossA, %lossB {quip.root} : tensor<1x1xf32>
  quip.write @loss, %loss : tensor<1x1xf32>
  %second = quip.exp %wideB {quip.root} : tensor<4x64xf32>
  %first = quip.exp %wideA {quip.root} : tensor<4x64xf32>
  quip.write @second, %second : tensor<4x64xf32>
  quip.write @first, %first : tensor<4x64xf32>
  return
}
