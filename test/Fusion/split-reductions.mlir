// RUN: quipc-opt %s --quip-split-reductions | FileCheck %s

// CHECK-LABEL: @long_row
// CHECK-NOT: quip.concat
// CHECK: %[[PIECES:.*]] = quip.reduce sum {{.*}} : tensor<2x2x10000x1xf32> -> tensor<2x2x1x1xf32>
// CHECK-NEXT: quip.reduce sum %[[PIECES]] [1]
func.func @long_row(%x: tensor<2x20000xf32>) -> tensor<2x1xf32> {
  %0 = quip.reduce sum %x [1] : tensor<2x20000xf32> -> tensor<2x1xf32>
  return %0 : tensor<2x1xf32>
}

// The padding must not win.
// CHECK-LABEL: @prime_lengths
// CHECK: quip.constant dense<0xFF800000> : tensor<1x1x5xf32>
// CHECK: quip.reduce max {{.*}} : tensor<1x17x4x5xf32>
// CHECK-NEXT: quip.reduce max
// CHECK: quip.constant dense<255> : tensor<1x1x5xui8>
// CHECK-COUNT-2: quip.reduce min
func.func @prime_lengths(%x: tensor<67x5xf32>, %bytes: tensor<67x5xui8>) -> (tensor<1x5xf32>, tensor<1x5xui8>) {
  %0 = quip.reduce max %x [0] : tensor<67x5xf32> -> tensor<1x5xf32>
  %1 = quip.reduce min %bytes [0] : tensor<67x5xui8> -> tensor<1x5xui8>
  return %0, %1 : tensor<1x5xf32>, tensor<1x5xui8>
}

// CHECK-LABEL: @separate_dimensions
// CHECK: quip.transpose %arg0 [1, 0, 2, 3]
// CHECK: quip.reduce sum {{.*}} : tensor<3x16x4x5xf32>
func.func @separate_dimensions(%x: tensor<8x3x8x5xf32>) -> tensor<1x3x1x5xf32> {
  %0 = quip.reduce sum %x [0, 2] : tensor<8x3x8x5xf32> -> tensor<1x3x1x5xf32>
  return %0 : tensor<1x3x1x5xf32>
}

// These are short, or fill the device as they are.
// CHECK-LABEL: @left_whole
// CHECK-NEXT: quip.reduce sum %arg0
// CHECK-NEXT: quip.reduce sum %arg0
// CHECK-NEXT: quip.reduce sum %arg1
// CHECK-NEXT: return
func.func @left_whole(%x: tensor<32x50000xf32>, %y: tensor<64x131072xf32>) -> (tensor<32x1xf32>, tensor<1x50000xf32>, tensor<1x131072xf32>) {
  %0 = quip.reduce sum %x [1] : tensor<32x50000xf32> -> tensor<32x1xf32>
  %1 = quip.reduce sum %x [0] : tensor<32x50000xf32> -> tensor<1x50000xf32>
  %2 = quip.reduce sum %y [0] : tensor<64x131072xf32> -> tensor<1x131072xf32>
  return %0, %1, %2 : tensor<32x1xf32>, tensor<1x50000xf32>, tensor<1x131072xf32>
}
