// Functions that were traced for one micro-batch. split-rows.mlir has those of the unsplit batch.

// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-weigh-micro-batches | FileCheck %s

// Mixing within a row is no obstacle.
// CHECK-LABEL: @mean
// CHECK: %[[OWN:.*]] = quip.reduce mean
// CHECK: %[[FOUR:.*]] = quip.constant dense<4.0
// CHECK: quip.div %[[OWN]], %[[FOUR]]
module @mean attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %0 = quip.softmax %y : tensor<3x3xf32>
    %loss = quip.reduce mean %0 [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

// CHECK-LABEL: @transposed_rows
// CHECK: %[[OWN:.*]] = quip.reduce mean
// CHECK: %[[FOUR:.*]] = quip.constant dense<4.0
// CHECK: quip.div %[[OWN]], %[[FOUR]]
module @transposed_rows attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %0 = quip.transpose %y [1, 0] : tensor<3x3xf32> -> tensor<3x3xf32>
    %1 = quip.matmul %w, %0 : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %loss = quip.reduce mean %1 [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

module @plain_sum attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    // expected-error @below {{does not tell whether this is divided by the batch's size}}
    %loss = quip.reduce sum %y [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

module @sum_over_batch_size attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    // expected-error @below {{does not tell whether this is divided by the batch's size}}
    %sum = quip.reduce sum %y [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    %rows = quip.constant dense<3.0> : tensor<1x1xf32>
    %loss = quip.div %sum, %rows : tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

module @root_of_mean attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %mean = quip.reduce mean %y [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    // expected-error @below {{here the loss is not a weighted sum over the rows}}
    %loss = quip.sqrt %mean : tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

module @extreme attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    // expected-error @below {{here the loss is not a weighted sum over the rows}}
    %loss = quip.reduce max %y [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

module @softmax_over_rows attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %0 = quip.transpose %y [1, 0] : tensor<3x3xf32> -> tensor<3x3xf32>
    // expected-error @below {{this lets the rows of a batch affect each other}}
    %1 = quip.softmax %0 : tensor<3x3xf32>
    %loss = quip.reduce mean %1 [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

module @contrastive attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %0 = quip.transpose %y [1, 0] : tensor<3x3xf32> -> tensor<3x3xf32>
    // expected-error @below {{this lets the rows of a batch affect each other}}
    %1 = quip.matmul %y, %0 : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %loss = quip.reduce mean %1 [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

module @batch_norm attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %0 = quip.reduce mean %y [0] : tensor<3x3xf32> -> tensor<1x3xf32>
    %1 = quip.broadcast %0 : tensor<1x3xf32> -> tensor<3x3xf32>
    // expected-error @below {{this lets the rows of a batch affect each other}}
    %2 = quip.sub %y, %1 : tensor<3x3xf32>
    %loss = quip.reduce mean %2 [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

// These need no model, so they are taken over the whole batch.
// CHECK-LABEL: @input_statistics
// CHECK: quip.read @"count0 of train.internal"
// CHECK: func.func @train.count
// CHECK: combine max
module @input_statistics attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<3x3xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3x3xf32>
  quip.state @loss loss : tensor<1x1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<3x3xf32>
    %x = quip.read @x : tensor<3x3xf32>
    %y = quip.matmul %x, %w : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
    %0 = quip.reduce max %x [0] : tensor<3x3xf32> -> tensor<1x3xf32>
    %1 = quip.broadcast %0 : tensor<1x3xf32> -> tensor<3x3xf32>
    %2 = quip.div %y, %1 : tensor<3x3xf32>
    %loss = quip.reduce mean %2 [0, 1] : tensor<3x3xf32> -> tensor<1x1xf32>
    quip.write @loss, %loss : tensor<1x1xf32>
    return
  }
}

// -----

module @penalty_over_rows attributes {quip.micro_batches = 4} {
  quip.state @w parameter : tensor<1xf32>
  quip.state @x input {copies = 4 : si64} : tensor<3xf32>
  quip.state @loss loss : tensor<1xf32>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<1xf32>
    %rows = quip.constant dense<3.0> : tensor<1xf32>
    // expected-error @below {{does not tell whether this is divided by the batch's size}}
    %loss = quip.div %w, %rows : tensor<1xf32>
    quip.write @loss, %loss : tensor<1xf32>
    return
  }
}
