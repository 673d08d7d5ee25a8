// RUN: quipc-opt %s --split-input-file --quip-weigh-micro-batches --quip-lower-accumulation | FileCheck %s

// Averaged ranks end a step with the first one's buffers.
// CHECK-LABEL: module @buffers
// CHECK: quip.program "step" [@train, @train.all_reduce, @train.offer_buffers, @train.reduce_buffers, @train.take_buffers]
// CHECK: %[[TWO:.*]] = quip.constant dense<2.0
// CHECK: quip.div %{{.*}}, %[[TWO]]
// CHECK: func.func @train.take_buffers
// CHECK: quip.write @copy
// CHECK: %[[OFFERED:.*]] = quip.read @buffers.internal
// CHECK-NEXT: %[[SUM:.*]] = quip.all_reduce sum %[[OFFERED]]
// CHECK-NEXT: quip.write @buffers.internal, %[[SUM]]
// CHECK: quip.read @rank.internal
// CHECK: quip.select
module @buffers attributes {quip.accumulate = #quip.accumulation<average>, quip.ranks = 2} {
  quip.state @centre buffer : tensor<1xf32>
  quip.state @copy internal {commits_to = @centre} : tensor<1xf32>
  quip.state @x input : tensor<1xf32>
  quip.state @loss loss : tensor<1xf32>
  quip.program "step" [@train]
  func.func @train() attributes {quip.per_micro_batch} {
    %x = quip.read @x : tensor<1xf32>
    quip.write @copy, %x : tensor<1xf32>
    quip.write @loss, %x : tensor<1xf32>
    return
  }
}

// -----

// A short last micro-batch is the third part. It adds to the others' total, which the ranks reduce once.
// CHECK-LABEL: module @short
// CHECK: quip.program "step" [@train.reset, @train, @last, @last.all_reduce]
// CHECK: func.func @train()
// CHECK: quip.constant dense<6.0
// CHECK: func.func @last()
// CHECK: quip.constant dense<6.0
// CHECK: %[[TOTAL:.*]] = quip.read @loss
// CHECK: quip.add %[[TOTAL]]
module @short attributes {quip.accumulate = #quip.accumulation<average>, quip.micro_batches = 2, quip.ranks = 2} {
  quip.state @x input {copies = 2 : si64} : tensor<1xf32>
  quip.state @rest input : tensor<1xf32>
  quip.state @loss loss : tensor<1xf32>
  quip.program "step" [@train, @last]
  func.func @train() attributes {quip.per_micro_batch, quip.continued_by = @last} {
    %x = quip.read @x : tensor<1xf32>
    quip.write @loss, %x : tensor<1xf32>
    return
  }
  func.func @last() attributes {quip.per_micro_batch, quip.continues, quip.micro_batches = 1} {
    %x = quip.read @rest : tensor<1xf32>
    quip.write @loss, %x : tensor<1xf32>
    return
  }
}
