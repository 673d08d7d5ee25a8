// A change of the scores is never dropped, whatever a provider accepts.

// RUN: not quipc-example %s --provider=rogue 2>&1 | FileCheck %s
// CHECK: 'quip.attention' op has a provider for a change of the scores that quip.fused_attention does not carry

!heads = tensor<1x2x1x8xf32>
module attributes {quip.precision = #quip.precision<fp32>, quip.micro_batches = 1,
    quip.optimizer = #quip.optimizer<kind = "sgd", groups = [<parameters = [@w], options = {lr = 0.1}>]>} {
  quip.state @w parameter : !heads
  quip.state @loss loss : tensor<f64>
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : !heads
    %mixed = quip.attention %w, %w, %w {scale = 1.0} : (!heads, !heads, !heads) -> !heads {
    ^bb0(%score: tensor<f32>):
      %capped = quip.tanh %score : tensor<f32>
      quip.yield %capped : tensor<f32>
    }
    %mean = quip.reduce mean %mixed [0, 1, 2, 3] : !heads -> tensor<1x1x1x1xf32>
    %scalar = quip.reshape %mean : tensor<1x1x1x1xf32> -> tensor<f32>
    %loss = quip.convert %scalar : tensor<f32> -> tensor<f64>
    quip.write @loss, %loss : tensor<f64>
    return
  }
}
