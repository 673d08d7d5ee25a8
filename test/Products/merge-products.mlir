// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-merge-products | FileCheck %s

!t = tensor<8x8xf32>
module attributes {quip.optimizer = #quip.optimizer<kind = "sgd", groups = [
    <parameters = [@query, @key, @detached, @twice], options = {}>, <parameters = [@slower], options = {}>]>} {
  // Only these two are alike: one group, one use each, and a gradient for both.
  // CHECK: quip.state @query parameter {label = "query + key", member_names = ["query", "key"]
  // CHECK-SAME: member_rows = array<i64: 8, 8>} : tensor<16x8xf32>
  // CHECK-NEXT: quip.state @detached parameter :
  // CHECK-NEXT: quip.state @twice parameter :
  // CHECK-NEXT: quip.state @slower parameter :
  quip.state @query parameter : !t
  quip.state @key parameter : !t
  quip.state @detached parameter : !t
  quip.state @twice parameter : !t
  quip.state @slower parameter : !t
  quip.state @x input : !t
  quip.state @loss loss : !t

  // CHECK-LABEL: func.func @train
  // CHECK: %[[MERGED:.*]] = quip.matmul {{.*}} -> tensor<8x16xf32>
  // CHECK: %[[QUERY:.*]] = quip.slice %[[MERGED]] dim 1 from 0
  // CHECK: %[[KEY:.*]] = quip.slice %[[MERGED]] dim 1 from 8
  // CHECK: quip.div %[[QUERY]], %[[KEY]]
  func.func @train() attributes {quip.per_micro_batch} {
    %x = quip.read @x : !t
    %query = quip.read @query : !t
    %key = quip.read @key : !t
    %detached = quip.read @detached : !t
    %twice = quip.read @twice : !t
    %slower = quip.read @slower : !t
    %t0 = quip.transpose %query [1, 0] : !t -> !t
    %t1 = quip.transpose %key [1, 0] : !t -> !t
    %t2 = quip.transpose %detached [1, 0] : !t -> !t
    %t3 = quip.transpose %twice [1, 0] : !t -> !t
    %t4 = quip.transpose %slower [1, 0] : !t -> !t
    %p0 = quip.matmul %x, %t0 : (!t, !t) -> !t
    %p1 = quip.matmul %x, %t1 : (!t, !t) -> !t
    %p2 = quip.matmul %x, %t2 : (!t, !t) -> !t
    %p3 = quip.matmul %x, %t3 : (!t, !t) -> !t
    %p4 = quip.matmul %x, %t4 : (!t, !t) -> !t
    %0 = quip.div %p0, %p1 : !t
    %1 = quip.stop_gradient %p2 : !t
    %2 = quip.mul %0, %1 : !t
    %3 = quip.mul %p3, %twice : !t
    %4 = quip.mul %2, %3 : !t
    %5 = quip.mul %4, %p4 : !t
    quip.write @loss, %5 : !t
    return
  }

  // CHECK-LABEL: func.func @eval
  // CHECK: %[[BUNDLE:.*]] = quip.read @query : tensor<16x8xf32>
  // CHECK: %[[MEMBER:.*]] = quip.slice %[[BUNDLE]] dim 0 from 8
  // CHECK: quip.write @loss, %[[MEMBER]]
  func.func @eval() attributes {quip.per_micro_batch} {
    %key = quip.read @key : !t
    quip.write @loss, %key : !t
    return
  }
}

// -----

// expected-error @below {{merging needs @train and quip.optimizer}}
module {}
