// Each rule has only the states that it needs.
// RUN: quipc-opt %s --quip-add-optimizer \
// RUN:   | FileCheck %s --implicit-check-not="quip.state @plain." --implicit-check-not=second_moment \
// RUN:       --implicit-check-not=working_copy --implicit-check-not=master

// CHECK: quip.state @plain.gradient
// CHECK: quip.state @{{.*}} optimizer_state {label = "heavy", {{.*}} slot = "first_moment"}
// CHECK: quip.state @{{.*}} optimizer_state {label = "heavy", scalars, {{.*}} slot = "step_count"}
module attributes {quip.optimizer = #quip.optimizer<kind = "sgd", groups = [
    <parameters = [@plain], options = {momentum = 0.0}>, <parameters = [@heavy], options = {momentum = 0.9}>]>} {
  quip.state @plain parameter : tensor<2xf32>
  quip.state @heavy parameter : tensor<2xf32>
  quip.state @loss loss : tensor<f64>
  quip.state @seen internal : tensor<2xbf16>
  func.func @train() attributes {quip.per_micro_batch} {
    %0 = quip.constant dense<0.0> : tensor<f64>
    quip.write @loss, %0 : tensor<f64>
    return
  }

  // A cast in evaluation alone must not move anything, because it is compiled later.
  func.func @eval() attributes {quip.per_micro_batch} {
    %plain = quip.read @plain : tensor<2xf32>
    %0 = quip.convert %plain : tensor<2xf32> -> tensor<2xbf16>
    quip.write @seen, %0 : tensor<2xbf16>
    %1 = quip.constant dense<0.0> : tensor<f64>
    quip.write @loss, %1 : tensor<f64>
    return
  }
}
