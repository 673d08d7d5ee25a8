// A ratio to a count of labels, plus a penalty that is the same for every micro-batch.

// RUN: quipc-opt %s --verify-diagnostics --quip-weigh-micro-batches | FileCheck %s --check-prefixes=CHECK,MEAN
// RUN: sed 's/^module attributes {/&quip.accumulate = #quip.accumulation<sum>, /' %s | quipc-opt --quip-weigh-micro-batches \
// RUN:   | FileCheck %s --check-prefixes=CHECK,SUM
// RUN: sed 's/micro_batches = 4/micro_batches = 1/' %s > %t.single
// RUN: quipc-opt %t.single -o %t.before && quipc-opt %t.single --quip-weigh-micro-batches | diff - %t.before

module attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<1xf32>
  quip.state @valid input {copies = 4 : si64} : tensor<3xf32>
  quip.state @loss loss : tensor<1xf32>

  // CHECK: quip.program "step" [@train.count, @train]
  quip.program "step" [@train]

  // CHECK-LABEL: func.func @train()
  // MEAN-DAG: %[[WHOLE:.*]] = quip.read @"count0 of train.internal"
  // MEAN-DAG: %[[TOTAL:.*]] = quip.reduce sum
  // MEAN: %[[RATIO:.*]] = quip.div %[[TOTAL]], %[[WHOLE]]
  // MEAN: %[[FOUR:.*]] = quip.constant dense<4.0
  // MEAN: %[[PENALTY:.*]] = quip.div %{{.*}}, %[[FOUR]]
  // MEAN: %[[LOSS:.*]] = quip.add %[[RATIO]], %[[PENALTY]]
  //
  // A sum keeps each micro-batch's own count, unless that is zero.
  // SUM: quip.reduce sum
  // SUM: %[[OWN:.*]] = quip.reduce sum
  // SUM: quip.read @"count0 of train.internal"
  // SUM: %[[EMPTY:.*]] = quip.compare eq %[[OWN]]
  // SUM: %[[COUNT:.*]] = quip.select %[[EMPTY]], %{{.*}}, %[[OWN]]
  // SUM: quip.div %{{.*}}, %[[COUNT]]
  // SUM-NOT: quip.div
  // SUM: %[[LOSS:.*]] = quip.add
  //
  // CHECK: quip.write @loss, %[[LOSS]] combine sum
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<1xf32>
    %valid = quip.read @valid : tensor<3xf32>
    %spread = quip.broadcast %w : tensor<1xf32> -> tensor<3xf32>
    %losses = quip.mul %spread, %valid : tensor<3xf32>
    %total = quip.reduce sum %losses [0] : tensor<3xf32> -> tensor<1xf32>
    %count = quip.reduce sum %valid [0] : tensor<3xf32> -> tensor<1xf32>
    %ratio = quip.div %total, %count : tensor<1xf32>
    %penalty = quip.mul %w, %w : tensor<1xf32>
    %loss = quip.add %ratio, %penalty : tensor<1xf32>
    quip.write @loss, %loss : tensor<1xf32>
    return
  }

  // Counting runs no model.
  // CHECK-LABEL: func.func @train.count() attributes {quip.per_micro_batch}
  // CHECK-NEXT: quip.read @valid
  // CHECK-NEXT: quip.reduce sum
  // MEAN-NEXT: quip.write @"count0 of train.internal", %{{.*}} combine sum
  // SUM: quip.write @"count0 of train.internal", %{{.*}} combine max
}
