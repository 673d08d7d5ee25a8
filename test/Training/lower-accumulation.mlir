// RUN: quipc-opt %s --split-input-file --quip-lower-accumulation | FileCheck %s --implicit-check-not=combine

module attributes {quip.micro_batches = 2} {
  quip.state @slab internal : tensor<8xf32>
  quip.state @a gradient {slab = @slab} : tensor<4xf32>
  quip.state @b gradient {slab = @slab, start = 4 : si64} : tensor<4xf32>
  quip.state @largest internal : tensor<4xf32>
  quip.state @fault index_fault : tensor<i64>
  quip.state @last internal : tensor<4xf32>

  // Every program starts from zero.
  // CHECK: quip.program "step" [@train.reset, @train]
  // CHECK: quip.program "gradients" [@train.reset, @train]
  quip.program "step" [@train]
  quip.program "gradients" [@train]

  // CHECK-LABEL: func.func @train()
  // CHECK: %[[SIN:.*]] = quip.sin
  // CHECK-NEXT: %[[OLD:.*]] = quip.read @a
  // CHECK-NEXT: %[[NEW:.*]] = quip.add %[[OLD]], %[[SIN]]
  // CHECK: %[[COS:.*]] = quip.cos
  // CHECK: %[[LARGEST:.*]] = quip.max %{{.*}}, %[[COS]]
  // CHECK: %[[FIRST:.*]] = quip.min
  // CHECK: quip.write @a, %[[NEW]]
  // CHECK: quip.write @largest, %[[LARGEST]]
  // CHECK: quip.write @fault, %[[FIRST]]
  // CHECK: quip.write @last, %[[COS]]
  func.func @train() attributes {quip.per_micro_batch} {
    %x = quip.read @last : tensor<4xf32>
    %0 = quip.sin %x : tensor<4xf32>
    %1 = quip.cos %x : tensor<4xf32>
    %2 = quip.iota : tensor<i64>
    quip.write @a, %0 combine sum : tensor<4xf32>
    quip.write @b, %1 combine sum : tensor<4xf32>
    quip.write @largest, %1 combine max : tensor<4xf32>
    quip.write @fault, %2 combine min : tensor<i64>
    quip.write @last, %1 : tensor<4xf32>
    return
  }

  // Once for the step, and once for the whole slab.
  // CHECK-LABEL: func.func @train.reset() {
  // CHECK-NEXT: quip.constant dense<0.0
  // CHECK-NEXT: quip.write @slab
  // CHECK-NEXT: quip.constant dense<0xFF800000>
  // CHECK-NEXT: quip.write @largest
  // CHECK-NEXT: quip.constant dense<9223372036854775807>
  // CHECK-NEXT: quip.write @fault
  // CHECK-NEXT: return
}

// -----

quip.state @a gradient : tensor<4xf32>

// A single micro-batch just writes.
// CHECK: func.func @train()
// CHECK-NEXT: quip.constant
// CHECK-NEXT: quip.write @a
// CHECK-NOT: reset
func.func @train() attributes {quip.per_micro_batch} {
  %0 = quip.constant dense<1.0> : tensor<4xf32>
  quip.write @a, %0 combine sum : tensor<4xf32>
  return
}
