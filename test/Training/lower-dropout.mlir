// RUN: quipc-opt %s --split-input-file --quip-lower-dropout -o %t
// RUN: not grep "= quip.dropout" %t
// RUN: quipc-opt %t --split-input-file --quip-simplify | FileCheck %s --implicit-check-not=quip.dropout

// CHECK: module attributes {quip.dropout, quip.micro_batches
module attributes {quip.micro_batches = 2} {
  quip.state @x input {copies = 2 : si64} : tensor<8xbf16>
  quip.state @loss loss : tensor<8xbf16>
  // CHECK: quip.program "refresh" [@number_micro_batches]
  quip.program "refresh" []

  // The key depends on the seed, the step and the micro-batch, and the mask on the op's stream too.
  // CHECK-LABEL: func.func @train
  // CHECK-DAG: %[[QUARTER:.*]] = quip.constant dense<-4611686018427387904>
  // CHECK-DAG: %[[SCALE:.*]] = quip.constant dense<1.33333337> : tensor<8xf32>
  // CHECK: %[[STATE:.*]] = quip.read @random_state
  // CHECK-DAG: quip.slice %[[STATE]] dim 0 from 0
  // CHECK-DAG: quip.slice %[[STATE]] dim 0 from 1
  // CHECK: quip.read @micro_batch.internal
  // CHECK: %[[FIRST:.*]] = quip.random_bits %[[KEY:.*]] from 3
  // CHECK: %[[BITS:.*]] = quip.random_bits %[[FIRST]] from 0 : tensor<i64> -> tensor<8xi64>
  // CHECK: %[[KEEPS:.*]] = quip.compare ge %[[BITS]], %[[QUARTER]]
  // CHECK: quip.select %[[KEEPS]], %[[SCALE]]
  // CHECK: quip.mul {{.*}} : tensor<8xf32>
  // CHECK: quip.random_bits %[[KEY]] from 4
  func.func @train() attributes {quip.per_micro_batch} {
    %x = quip.read @x : tensor<8xbf16>
    %0 = quip.dropout %x {probability = 0.25, stream = 3 : si64} : tensor<8xbf16>
    %1 = quip.dropout %0 {probability = 0.5, stream = 4 : si64} : tensor<8xbf16>
    quip.write @loss, %1 : tensor<8xbf16>
    return
  }

  // CHECK: quip.state @micro_batch.internal internal {copies = 2 : si64, {{.*}}slab = @micro_batches.internal}
  // CHECK: %[[NUMBERS:.*]] = quip.iota : tensor<2xi64>
  // CHECK: quip.write @micro_batches.internal, %[[NUMBERS]]
}

// -----

quip.state @x input : tensor<8xf32>
quip.state @loss loss : tensor<8xf32>

// Dropping everything draws nothing, and does not divide by zero.
// CHECK-LABEL: func.func @train
// CHECK-NEXT: %[[ZERO:.*]] = quip.constant dense<0.0
// CHECK-NEXT: quip.read @x
// CHECK-NEXT: quip.mul %{{.*}}, %[[ZERO]]
// CHECK-NEXT: quip.write
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<8xf32>
  %0 = quip.dropout %x {probability = 1.0, stream = 0 : si64} : tensor<8xf32>
  quip.write @loss, %0 : tensor<8xf32>
  return
}
