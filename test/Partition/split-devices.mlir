// RUN: quipc-opt %s --split-input-file --quip-split-devices | FileCheck %s --implicit-check-not=quip.transfer \
// RUN:   --implicit-check-not="quip.state @first" --implicit-check-not="quip.state @second" --implicit-check-not=quip.mul

// The activation and its gradient each get a channel.
// CHECK: quip.channels = [#quip.channel<sender = 0, receiver = 1, bytes = 16, slots = 2>,
// CHECK-SAME: #quip.channel<sender = 1, receiver = 0, bytes = 16, slots = 2>]

// The first device begins the second micro-batch while it waits for the first one's gradient.
// CHECK-LABEL: module @device0
// CHECK: quip.state @first parameter
// CHECK: quip.state @first.gradient
// CHECK: func.func @train() attributes {quip.in_flight = 2 : i64, quip.links = [@send0.internal, @receive1.internal]
// CHECK-SAME: quip.schedule = [#quip.turn<phase = 0, micro_batch = 0>, #quip.turn<phase = 0, micro_batch = 1>,
// CHECK: %[[HIDDEN:.*]] = quip.mul
// CHECK-NEXT: quip.write @send0.internal, %[[HIDDEN]]
// CHECK-NEXT: %[[BACK:.*]] = quip.read @receive1.internal {phase = 2
// CHECK-NEXT: quip.mul %[[BACK]]
// CHECK: quip.state @send0.internal internal {channel = 0 : si64, device = 0

// CHECK-LABEL: module @device1
// CHECK: quip.state @second parameter
// CHECK: func.func @train() attributes {quip.in_flight = 1 : i64, quip.links = [@receive0.internal, @send1.internal]
// CHECK: %[[SECOND:.*]] = quip.read @second
// CHECK-NEXT: %[[RECEIVED:.*]] = quip.read @receive0.internal {phase = 1
// CHECK-NEXT: quip.mul %[[RECEIVED]], %[[SECOND]]
// CHECK-NEXT: quip.write @loss
// CHECK-NEXT: quip.write @send1.internal, %[[SECOND]]
!t = tensor<4xf32>
module attributes {quip.micro_batches = 2, quip.stages = [#quip.stage<device = 0>, #quip.stage<device = 1>]} {
  quip.state @x input {copies = 2 : si64} : !t
  quip.state @first parameter {device = 0 : si64} : !t
  quip.state @first.gradient gradient {device = 0 : si64, label = "first"} : !t
  quip.state @second parameter {device = 1 : si64} : !t
  quip.state @loss loss {device = 1 : si64} : !t
  func.func @train() attributes {quip.per_micro_batch} {
    %x = quip.read @x : !t
    %first = quip.read @first : !t
    %second = quip.read @second : !t
    %0 = quip.mul %x, %first : !t
    %1 = quip.transfer %0 from 0 to 1 : !t
    %2 = quip.mul %1, %second : !t
    quip.write @loss, %2 combine sum : !t
    %3 = quip.transfer %second from 1 to 0 : !t
    %4 = quip.mul %3, %x : !t
    quip.write @first.gradient, %4 combine sum : !t
    return
  }
}

// -----

// CHECK-LABEL: module @alone
// CHECK-NEXT: quip.state @w parameter :
// CHECK-NEXT: }
module @alone attributes {quip.stages = [#quip.stage<device = 0>]} {
  quip.state @w parameter : tensor<4xf32>
}
