// Functions of the unsplit batch shrink to one part.

// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-weigh-micro-batches | FileCheck %s

// The batch's size stays, a penalty is shared out, and a scalar is not split.
// CHECK-LABEL: module @sizes
// CHECK: quip.state @x input {copies = 4 : si64} : tensor<2x3xf32>
// CHECK: quip.state @scale input {shared} : tensor<1x1xf32>
// CHECK: quip.broadcast %{{.*}} -> tensor<2x3xf32>
// CHECK: %[[SUM:.*]] = quip.reduce sum
// CHECK: %[[EIGHT:.*]] = quip.constant dense<8.0
// CHECK: %[[MEAN:.*]] = quip.div %[[SUM]], %[[EIGHT]]
// CHECK: %[[PENALTY:.*]] = quip.div %{{.*}}, %[[EIGHT]]
// CHECK: %[[FOUR:.*]] = quip.constant dense<4.0
// CHECK: %[[SHARE:.*]] = quip.div %[[PENALTY]], %[[FOUR]]
// CHECK: %[[LOSS:.*]] = quip.add %[[MEAN]], %[[SHARE]]
// CHECK: quip.write @loss, %[[LOSS]] combine sum
module @sizes attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<1x1xf32>
  quip.state @x input {copies = 4 : si64} : tensor<8x3xf32>
  quip.state @scale input {shared} : tensor<1x1xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch, quip.unsplit_rows = #quip.rows<rank = 8, micro_batch = 2>} {
    %w = quip.read @w : tensor<1x1xf32>
    %x = quip.read @x : tensor<8x3xf32>
    %scale = quip.read @scale : tensor<1x1xf32>
    %scaled = quip.mul %w, %scale : tensor<1x1xf32>
    %spread = quip.broadcast %scaled : tensor<1x1xf32> -> tensor<8x3xf32>
    %y = quip.mul %spread, %x : tensor<8x3xf32>
    %sum = quip.reduce sum %y [0, 1] : tensor<8x3xf32> -> tensor<1x1xf32>
    %rows = quip.constant dense<8.0> : tensor<1x1xf32>
    %mean = quip.div %sum, %rows : tensor<1x1xf32>
    %penalty = quip.div %w, %rows : tensor<1x1xf32>
    %loss = quip.add %mean, %penalty : tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

// Seven rows are two micro-batches of four, and the eighth does not count. A maximum waits for both.
// CHECK-LABEL: module @short
// CHECK: quip.state @x input {copies = 2 : si64} : tensor<4xf32>
// CHECK: quip.program "step" [@train, @train.finish]
// CHECK: func.func @train()
// CHECK: %[[SEVEN:.*]] = quip.constant dense<7>
// CHECK: quip.compare lt %{{.*}}, %[[SEVEN]]
// CHECK: %[[COUNTED:.*]] = quip.select
// CHECK: %[[MEAN:.*]] = quip.reduce mean %[[COUNTED]]
// CHECK: %[[PARTS:.*]] = quip.constant dense<1.75
// CHECK: quip.div %[[MEAN]], %[[PARTS]]
// CHECK: quip.write @"total0 of train.internal", %{{.*}} combine max
// CHECK: func.func @train.finish()
// CHECK-NEXT: %[[LARGEST:.*]] = quip.read @"total0 of train.internal"
// CHECK-NEXT: %[[METRIC:.*]] = quip.exp %[[LARGEST]]
// CHECK-NEXT: quip.write @largest, %[[METRIC]]
module @short attributes {quip.micro_batches = 2} {
  quip.state @w parameter : tensor<1xf32>
  quip.state @x input {copies = 2 : si64} : tensor<7xf32>
  quip.state @loss loss : tensor<1xf32>
  quip.state @largest metric : tensor<1xf32>
  quip.program "step" [@train]
  func.func @train() attributes {quip.per_micro_batch, quip.unsplit_rows = #quip.rows<rank = 7, micro_batch = 4>} {
    %w = quip.read @w : tensor<1xf32>
    %x = quip.read @x : tensor<7xf32>
    %spread = quip.broadcast %w : tensor<1xf32> -> tensor<7xf32>
    %y = quip.mul %spread, %x : tensor<7xf32>
    %loss = quip.reduce mean %y [0] : tensor<7xf32> -> tensor<1xf32>
    %max = quip.reduce max %y [0] : tensor<7xf32> -> tensor<1xf32>
    %metric = quip.exp %max : tensor<1xf32>
    quip.write @largest, %metric : tensor<1xf32>
    quip.write @loss, %loss : tensor<1xf32>
    return
  }
}

// -----

// A weight with a row for each of the joined batch's is read at this rank's.
// CHECK-LABEL: module @own_rows
// CHECK: quip.read @rank.internal
// CHECK: quip.gather {{.*}} (tensor<1x2x3xf32>, tensor<1x1x3xi64>)
// CHECK: quip.state @rank.internal internal {holds_rank
module @own_rows attributes {quip.ranks = 2} {
  quip.state @w parameter : tensor<6xf32>
  quip.state @x input : tensor<6xf32>
  quip.state @loss loss : tensor<1xf32>
  func.func @train() attributes {quip.per_micro_batch, quip.unsplit_rows = #quip.rows<rank = 3, micro_batch = 3>} {
    %w = quip.read @w : tensor<6xf32>
    %x = quip.read @x : tensor<6xf32>
    %y = quip.mul %w, %x : tensor<6xf32>
    %loss = quip.reduce sum %y [0] : tensor<6xf32> -> tensor<1xf32>
    quip.write @loss, %loss : tensor<1xf32>
    return
  }
}

// -----

module @halves attributes {quip.micro_batches = 2, quip.ranks = 2} {
  quip.state @x input {copies = 2 : si64} : tensor<8xf32>
  quip.state @loss loss : tensor<1xf32>
  func.func @train() attributes {quip.per_micro_batch, quip.unsplit_rows = #quip.rows<rank = 4, micro_batch = 2>} {
    %x = quip.read @x : tensor<8xf32>
    // expected-error @below {{affect each other, so 2 micro-batches on each of 2 ranks cannot give}}
    %half = quip.slice %x dim 0 from 4 step 1 : tensor<8xf32> -> tensor<4xf32>
    %loss = quip.reduce sum %half [0] : tensor<4xf32> -> tensor<1xf32>
    quip.write @loss, %loss : tensor<1xf32>
    return
  }
}

// -----

module @shared_attention attributes {quip.micro_batches = 2} {
  quip.state @w parameter : tensor<1x2x1x2xf32>
  quip.state @loss loss : tensor<1x1x1x1xf32>
  func.func @train() attributes {quip.per_micro_batch, quip.unsplit_rows = #quip.rows<rank = 2, micro_batch = 1>} {
    %w = quip.read @w : tensor<1x2x1x2xf32>
    // expected-error @below {{this attention has dropout that all the rows of a batch share}}
    %y = quip.attention %w, %w, %w {scale = 1.0, dropout = 0.5}
      : (tensor<1x2x1x2xf32>, tensor<1x2x1x2xf32>, tensor<1x2x1x2xf32>) -> tensor<1x2x1x2xf32>
    %loss = quip.reduce sum %y [1, 3] : tensor<1x2x1x2xf32> -> tensor<1x1x1x1xf32>
    quip.write @loss, %loss : tensor<1x1x1x1xf32>
    return
  }
}
