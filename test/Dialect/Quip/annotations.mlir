// Every kind of annotation survives printing and parsing.
// RUN: quipc-opt %s | quipc-opt | FileCheck %s

// CHECK-LABEL: module @full
// CHECK-SAME: quip.accumulate = #quip.accumulation<sum>
// CHECK-SAME: quip.channels = [#quip.channel<sender = 0, receiver = 1, bytes = 8, slots = 2>]
// CHECK-SAME: quip.general_attentions = [#quip.obstacle<location = "in \22a\22", reason = "why">]
// CHECK-SAME: #quip.optimizer<kind = "sgd", groups = [<parameters = [@a, @b], options = {nesterov = true}>, <options = {}>]>
// CHECK-SAME: quip.precision = #quip.precision<fp16>
// CHECK-SAME: quip.stages = [#quip.stage<device = 0, modules = ["a", "b"]>, #quip.stage<device = 1>]
// CHECK-SAME: #quip.target<card = "sm_100", backend = cpu, deterministic = true, providers = ["one", "two"]>
module @full attributes {
    quip.accumulate = #quip.accumulation<sum>,
    quip.channels = [#quip.channel<sender = 0, receiver = 1, bytes = 8, slots = 2>],
    quip.general_attentions = [#quip.obstacle<location = "in \"a\"", reason = "why">],
    quip.optimizer = #quip.optimizer<kind = "sgd", groups = [
      <parameters = [@a, @b], options = {nesterov = true}>, <parameters = [], options = {}>]>,
    quip.precision = #quip.precision<fp16>,
    quip.stages = [#quip.stage<device = 0, modules = ["a", "b"]>, #quip.stage<device = 1, modules = []>],
    quip.target = #quip.target<card = "sm_100", backend = cpu, deterministic = true, providers = ["one", "two"]>} {
  // CHECK: qexec.parts = [#quip.part<first_command = 3, phase = -1, micro_batch = 1>]
  // CHECK-SAME: quip.continued_by = @train, quip.continues, quip.in_flight = 2
  // CHECK-SAME: quip.schedule = [#quip.turn<phase = 2, micro_batch = 1>]
  // CHECK-SAME: quip.unsplit_rows = #quip.rows<rank = 8, micro_batch = 2>
  func.func private @train() attributes {
    qexec.parts = [#quip.part<first_command = 3, phase = -1, micro_batch = 1>],
    quip.continued_by = @train, quip.continues, quip.in_flight = 2,
    quip.schedule = [#quip.turn<phase = 2, micro_batch = 1>], quip.unsplit_rows = #quip.rows<rank = 8, micro_batch = 2>}
}

// CHECK: module @defaults attributes {quip.target = #quip.target<card = "H100">}
module @defaults attributes {quip.target = #quip.target<card = "H100", backend = cuda, deterministic = false>} {}
