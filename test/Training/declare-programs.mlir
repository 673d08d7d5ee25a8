// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-declare-programs \
// RUN:   | FileCheck %s --implicit-check-not=without_dropout --implicit-check-not="quip.write @mean,"
// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-declare-programs=verification \
// RUN:   | FileCheck %s --check-prefix=VERIFY

!heads = tensor<1x2x1x8xf32>
quip.state @mean buffer : !heads
quip.state @constant buffer : !heads
quip.state @loss loss : !heads

// A function that writes a buffer works on a copy, and only training's is ever committed.
// CHECK-LABEL: func.func @train()
// CHECK-NEXT: quip.read @"mean in train.internal"
// CHECK-NEXT: quip.read @constant
// CHECK: quip.dropout
// CHECK: quip.write @"mean in train.internal"
func.func @train() attributes {quip.per_micro_batch} {
  %mean = quip.read @mean : !heads
  %constant = quip.read @constant : !heads
  %0 = quip.dropout %mean {probability = 0.5, stream = 0 : si64} : !heads
  %1 = quip.attention %0, %constant, %0 {scale = 1.0, dropout = 0.5} : (!heads, !heads, !heads) -> !heads
  quip.write @mean, %0 : !heads
  quip.write @loss, %1 : !heads
  return
}

func.func @eval() attributes {quip.per_micro_batch} {
  %mean = quip.read @mean : !heads
  %0 = quip.neg %mean : !heads
  quip.write @mean, %0 : !heads
  quip.write @loss, %0 : !heads
  return
}

// CHECK: quip.program "refresh" []
// CHECK-NEXT: quip.program "step" [@train.copy_buffers, @train]
// CHECK-NEXT: quip.program "gradients" [@train.copy_buffers, @train]
// CHECK-NEXT: quip.program "evaluate" [@eval.copy_buffers, @eval]
// CHECK-NEXT: quip.state @"mean in train.internal" internal {commits_to = @mean, copy_of = @mean,
// The copy is made once, not for each micro-batch.
// CHECK-NEXT: func.func @train.copy_buffers() {
// CHECK-NEXT: %[[MEAN:.*]] = quip.read @mean
// CHECK-NEXT: quip.write @"mean in train.internal", %[[MEAN]]
// CHECK-NOT: commits_to

// VERIFY: func.func @train_without_dropout()
// Dropout stays in the graph, with a probability that drops nothing.
// VERIFY: quip.dropout {{.*}}probability = 2.2{{[0-9]*}}E-308
// VERIFY: quip.attention {{.*}}dropout = 2.2{{[0-9]*}}E-308
// VERIFY: quip.program "gradients_without_dropout" [@train_without_dropout.copy_buffers, @train_without_dropout]

// -----

// expected-error @below {{the module needs a function @train that writes the loss}}
module {}

// -----

// expected-error @below {{the module needs a function @train that writes the loss}}
module {
  func.func @train() {
    return
  }
}
