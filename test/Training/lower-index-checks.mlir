// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-lower-index-checks \
// RUN:   | FileCheck %s --implicit-check-not=quip.check_index

module attributes {quip.micro_batches = 3} {
  quip.state @labels input {copies = 3 : si64} : tensor<2x4xi64>
  quip.state @loss loss : tensor<2x3xi64>

  // A fault is the first bad position in the whole batch of the input, before the shift.
  // CHECK-LABEL: func.func @train
  // CHECK: %[[SHIFTED:.*]] = quip.slice
  // CHECK-DAG: %[[LOWER:.*]] = quip.constant dense<0> : tensor<2x3xi64>
  // CHECK-DAG: quip.compare lt %[[SHIFTED]], %[[LOWER]]
  // CHECK-DAG: %[[UPPER:.*]] = quip.constant dense<10>
  // CHECK-DAG: quip.compare ge %[[SHIFTED]], %[[UPPER]]
  // CHECK-DAG: %[[IGNORED:.*]] = quip.constant dense<-100>
  // CHECK-DAG: quip.compare ne %[[SHIFTED]], %[[IGNORED]]
  // CHECK: %[[BAD:.*]] = quip.and
  // CHECK: quip.read @micro_batch.internal
  // CHECK: quip.constant dense<8>
  // CHECK: quip.iota : tensor<2x4xi64>
  // CHECK: %[[POSITIONS:.*]] = quip.slice %{{.*}} dim 1 from 1
  // CHECK: quip.select %[[BAD]], %[[POSITIONS]]
  // CHECK: quip.reduce min
  // CHECK: quip.write @check0.index_fault, %{{.*}} combine min
  // CHECK: quip.write @check1.index_fault, %{{.*}} combine min
  func.func @train() attributes {quip.per_micro_batch} {
    %labels = quip.read @labels : tensor<2x4xi64>
    %shifted = quip.slice %labels dim 1 from 1 step 1 : tensor<2x4xi64> -> tensor<2x3xi64>
    %0 = quip.check_index %shifted in 0 to 10 or -100 : tensor<2x3xi64> loc("head")
    %computed = quip.mul %0, %0 : tensor<2x3xi64>
    %1 = quip.check_index %computed in -5 to 5 : tensor<2x3xi64>
    quip.write @loss, %1 : tensor<2x3xi64>
    return
  }

  // It shares the first check's state, and clears what training left in the second's.
  // CHECK-LABEL: func.func @eval
  // CHECK: quip.write @check0.index_fault, %{{.*}} combine min
  // CHECK: quip.write @loss
  // CHECK-NEXT: %[[NONE:.*]] = quip.constant dense<9223372036854775807>
  // CHECK-NEXT: quip.write @check1.index_fault, %[[NONE]] :
  func.func @eval() attributes {quip.per_micro_batch} {
    %labels = quip.read @labels : tensor<2x4xi64>
    %shifted = quip.slice %labels dim 1 from 1 step 1 : tensor<2x4xi64> -> tensor<2x3xi64>
    %0 = quip.check_index %shifted in 0 to 10 or -100 : tensor<2x3xi64> loc("head")
    quip.write @loss, %0 : tensor<2x3xi64>
    return
  }

  // CHECK: quip.state @check0.index_fault index_fault {index_input = @labels, index_range = array<i64: 0, 10>
  // CHECK: quip.state @check1.index_fault index_fault {index_range = array<i64: -5, 5>, label = "check1"}
  // CHECK-NOT: index_fault
}

// -----

quip.state @loss loss : tensor<4xi64>

// Known positions cost nothing at run time.
// CHECK: func.func @train
// CHECK-NEXT: quip.iota
// CHECK-NEXT: quip.write @loss
// CHECK-NOT: index_fault
func.func @train() attributes {quip.per_micro_batch} {
  %positions = quip.iota : tensor<4xi64>
  %0 = quip.check_index %positions in 0 to 4 : tensor<4xi64>
  quip.write @loss, %0 : tensor<4xi64>
  return
}

// -----

quip.state @loss loss : tensor<5xi64>
func.func @train() attributes {quip.per_micro_batch} {
  %positions = quip.iota : tensor<5xi64>
  // expected-error @below {{index 4 is out of range: it must be from 0 to 3}}
  %0 = quip.check_index %positions in 0 to 4 : tensor<5xi64>
  quip.write @loss, %0 : tensor<5xi64>
  return
}

// -----

quip.state @loss loss : tensor<i64>
func.func @train() attributes {quip.per_micro_batch} {
  %index = quip.constant dense<-5> : tensor<i64>
  // expected-error @below {{index -5 is out of range: it must be from -4 to 3}}
  %0 = quip.check_index %index in -4 to 4 : tensor<i64>
  quip.write @loss, %0 : tensor<i64>
  return
}
