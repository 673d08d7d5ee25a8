// RUN: quipc-opt %s --quip-scale-loss | FileCheck %s
// RUN: quipc-opt %s --quip-scale-loss --quip-differentiate | FileCheck %s --check-prefix=BACKWARD

// Other types have the range of f32, and need no scale.
// RUN: sed 's/<fp16>/<bf16>/' %s > %t && quipc-opt %t -o %t.before && quipc-opt %t --quip-scale-loss | diff - %t.before

module attributes {quip.precision = #quip.precision<fp16>} {
  quip.state @w parameter : tensor<f32>
  quip.state @loss loss : tensor<f32>
  // CHECK: quip.program "refresh" [@start_loss_scale]
  quip.program "refresh" []

  // The loss is reported as it is, and the backward pass starts from the scale.
  // BACKWARD-LABEL: func.func @train
  // BACKWARD: %[[LOSS:.*]] = quip.neg
  // BACKWARD: quip.write @loss, %[[LOSS]]
  // BACKWARD: quip.read @loss_scale
  // BACKWARD: quip.write @w.gradient
  func.func @train() attributes {quip.per_micro_batch} {
    %w = quip.read @w : tensor<f32>
    %0 = quip.neg %w : tensor<f32>
    quip.write @loss, %0 : tensor<f32>
    return
  }

  // The scale starts at 2^16. One from a checkpoint stays, and so does the count of steps beside it.
  // CHECK: quip.state @loss_scale loss_scale : tensor<2xf64>
  // CHECK-LABEL: func.func @start_loss_scale
  // CHECK: %[[OLD:.*]] = quip.read @loss_scale
  // CHECK-DAG: %[[UNSET:.*]] = quip.compare eq %[[OLD]],
  // CHECK-DAG: %[[POSITION:.*]] = quip.iota
  // CHECK-DAG: %[[FIRST:.*]] = quip.compare eq %[[POSITION]],
  // CHECK: %[[STARTS:.*]] = quip.and %[[UNSET]], %[[FIRST]]
  // CHECK: %[[START:.*]] = quip.constant dense<6.553600e+04>
  // CHECK: %[[NEW:.*]] = quip.select %[[STARTS]], %[[START]], %[[OLD]]
  // CHECK: quip.write @loss_scale, %[[NEW]]
}
