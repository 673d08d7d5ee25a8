// DEFINE: %{lower} = quipc-opt --split-input-file --mlir-print-local-scope \
// DEFINE:   --quip-choose-roots --quip-fuse --quip-lay-out-state --convert-quip-to-qexec
// RUN: %{lower} %s | FileCheck %s --check-prefixes=CHECK,FREE --implicit-check-not=qexec.kernel
// RUN: sed 's/deterministic = false/deterministic = true/' %s | %{lower} | FileCheck %s --check-prefixes=CHECK,FIXED

// Identical layers share a kernel, and a different constant does not.
// CHECK-LABEL: module @sharing
// CHECK-COUNT-2: qexec.launch @pointwise0_1x4
// CHECK: qexec.launch @pointwise1_1x4
// CHECK-COUNT-2: qexec.kernel
module @sharing {
  quip.state @a internal : tensor<4xf32>
  quip.state @b internal : tensor<4xf32>
  quip.state @c internal : tensor<4xf32>
  func.func @fill() {
    %one = quip.constant dense<1.0> : tensor<4xf32>
    %two = quip.constant dense<2.0> : tensor<4xf32>
    quip.write @a, %one : tensor<4xf32>
    quip.write @b, %one : tensor<4xf32>
    quip.write @c, %two : tensor<4xf32>
    return
  }
}

// -----

// Each op rounds, so that fusion changes no result.
// CHECK: qexec.kernel
// CHECK: math.exp {{.*}} : f32
// CHECK-NEXT: %[[ROUNDED:.*]] = arith.truncf {{.*}} to bf16
// CHECK-NEXT: arith.extf %[[ROUNDED]]
// CHECK-NEXT: math.log
// CHECK-NEXT: arith.truncf
quip.state @x internal : tensor<4xbf16>
func.func @rounding() {
  %x = quip.read @x : tensor<4xbf16>
  %0 = quip.exp %x : tensor<4xbf16>
  %1 = quip.log %0 : tensor<4xbf16>
  quip.write @x, %1 : tensor<4xbf16>
  return
}

// -----

// CHECK: qexec.kernel @row0_2x3
// CHECK: arith.extui {{.*}} : i8 to i64
// CHECK-NEXT: qexec.reduce row max
// CHECK-NEXT: arith.trunci
// CHECK-NEXT: qexec.store row
quip.state @bytes internal : tensor<2x3xui8>
quip.state @largest internal : tensor<2x1xui8>
func.func @unsigned() {
  %bytes = quip.read @bytes : tensor<2x3xui8>
  %0 = quip.reduce max %bytes [1] : tensor<2x3xui8> -> tensor<2x1xui8>
  quip.write @largest, %0 : tensor<2x1xui8>
  return
}

// -----

// A piece is loaded only where it exists.
// CHECK: qexec.kernel
// CHECK: %[[FIRST:.*]] = qexec.below 3
// CHECK: qexec.load {{.*}} if %[[FIRST]]
// CHECK: %[[SECOND:.*]] = arith.xori %[[FIRST]]
// CHECK: qexec.load {{.*}}(d0 - 3){{.*}} if %[[SECOND]]
quip.state @piece internal : tensor<3xf32>
quip.state @whole internal : tensor<6xf32>
func.func @concat() {
  %piece = quip.read @piece : tensor<3xf32>
  %0 = quip.concat %piece, %piece dim 0 : tensor<3xf32>, tensor<3xf32> -> tensor<6xf32>
  quip.write @whole, %0 : tensor<6xf32>
  return
}

// -----

// No index reaches memory unclamped.
// CHECK: qexec.kernel @pointwise0_1x9
// CHECK: qexec.kernel @scatter1_4x1
// CHECK: %[[SOURCE:.*]] = qexec.clamp %{{.*}} to 7
// CHECK: qexec.load {{.*}}(%[[SOURCE]])]
// CHECK: %[[TARGET:.*]] = qexec.clamp %{{.*}} to 9
// FREE: qexec.accumulate {{.*}}(%[[TARGET]])] : memref
// FIXED: qexec.accumulate {{.*}}(%[[TARGET]])] {ordered}
module attributes {quip.target = #quip.target<card = "H100", deterministic = false>} {
  quip.state @source internal : tensor<7xf32>
  quip.state @target internal : tensor<9xf32>
  quip.state @indices internal : tensor<4xi64>
  func.func @indexing() {
    %source = quip.read @source : tensor<7xf32>
    %i = quip.read @indices : tensor<4xi64>
    %zero = quip.constant dense<0.0> : tensor<9xf32>
    %0 = quip.gather %source[%i] dim 0 : (tensor<7xf32>, tensor<4xi64>) -> tensor<4xf32>
    %1 = quip.scatter_add %zero[%i], %0 dim 0 : (tensor<9xf32>, tensor<4xi64>, tensor<4xf32>) -> tensor<9xf32>
    quip.write @target, %1 : tensor<9xf32>
    return
  }
}
