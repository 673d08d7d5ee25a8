// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-add-optimizer -o %t
// RUN: FileCheck %s --implicit-check-not=@rule < %t
// RUN: FileCheck %s --check-prefix=STATE < %t

// A rule sees each part of a merged parameter, beside a group that is built in.

// STATE-DAG: columns = ["rate", "lr", "weight_decay", "momentum", "dampening"], initial = array<f64: 5.000000e-01,
// STATE-DAG: optimizer_state {label = "query", slot = "state.sum"} : tensor<4x8xf32>
// STATE-DAG: optimizer_state {label = "key", slot = "state.sum"} : tensor<4x8xf32>
// STATE-DAG: quip.state @key.parameter.internal internal {label = "key.parameter", slab = @parameter_slab0.internal, start = 32 : si64} : tensor<4x8xf32>
// CHECK: func.func @update
// CHECK-COUNT-2: quip.sqrt {{.*}} : tensor<4x8xf32>
// CHECK: quip.write @key.parameter.internal,
// CHECK: quip.write @parameter_slab1.internal,
module attributes {quip.optimizer = #quip.optimizer<kind = "sgd", groups = [
    <parameters = [@merged], options = {kind = "traced", numbers = {rate = 0.5}, rules = {query = @rule, key = @rule}}>,
    <parameters = [@bias], options = {lr = 0.25}>]>} {
  quip.state @merged parameter {label = "query + key", member_names = ["query", "key"], member_rows = array<i64: 4, 4>} : tensor<8x8xf32>
  quip.state @bias parameter : tensor<8xf32>
  quip.state @rule.gradient internal {slot = "gradient"} : tensor<4x8xf32>
  quip.state @rule.weights internal {slot = "weights"} : tensor<4x8xf32>
  quip.state @rule.sum internal {label = "state.sum", slot = "state"} : tensor<4x8xf32>
  quip.program "step" [@train]
  func.func @train() {
    return
  }
  func.func private @rule() {
    %gradient = quip.read @rule.gradient : tensor<4x8xf32>
    %sum = quip.read @rule.sum : tensor<4x8xf32>
    %next = quip.add %sum, %gradient : tensor<4x8xf32>
    %root = quip.sqrt %next : tensor<4x8xf32>
    quip.write @rule.weights, %root : tensor<4x8xf32>
    quip.write @rule.sum, %next : tensor<4x8xf32>
    return
  }
}

// -----

module attributes {quip.optimizer = #quip.optimizer<kind = "traced", groups = [<parameters = [@w], options = {}>]>} {
  // expected-error @below {{no rule updates w}}
  quip.state @w parameter : tensor<8xf32>
  quip.program "step" [@train]
  func.func @train() {
    return
  }
}
