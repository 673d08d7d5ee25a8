// What no provider takes runs as products, and the plan says where and why.

// RUN: quipc-opt %s --quip-select-attention | FileCheck %s

// CHECK: quip.general_attentions = [
// CHECK-SAME: #quip.obstacle<location = "in wide at model.py:3", reason = "fused attention needs a 16-bit type">,
// CHECK-SAME: #quip.obstacle<location = "in odd", reason = "fused attention needs head sizes that are multiples of 8, up to 512">,
// CHECK-SAME: #quip.obstacle<location = "in large", reason = "fused attention needs head sizes that are multiples of 8, up to 512">,
// CHECK-NOT: "in single"
// CHECK-NOT: "in many"
// CHECK-SAME: #quip.obstacle<location = "in everything", reason = "fused attention cannot drop everything">]

!wide = tensor<1x2x1x8xf32>
!half = tensor<1x2x1x8xf16>
!odd = tensor<1x2x1x12xf16>
!large = tensor<1x2x1x520xf16>
!single = tensor<1x1x1x8xf16>
!many = tensor<65536x2x1x8xf16>
!grouped = tensor<1x2x6x8xf16>
quip.state @loss loss : !grouped

// CHECK-LABEL: @train
func.func @train(%wide: !wide, %half: !half, %odd: !odd, %large: !large, %single: !single, %grouped: !grouped,
                 %many: !many) attributes {quip.per_micro_batch} {
  %0 = quip.attention %wide, %wide, %wide {scale = 1.0} : (!wide, !wide, !wide) -> !wide loc("wide"("model.py":3:0))
  %1 = quip.attention %odd, %odd, %odd {scale = 1.0} : (!odd, !odd, !odd) -> !odd loc("odd")
  %3 = quip.attention %large, %large, %large {scale = 1.0} : (!large, !large, !large) -> !large loc("large")
  %4 = quip.attention %half, %single, %single {scale = 1.0} : (!half, !single, !single) -> !half loc("single")
  %all = quip.attention %many, %many, %many {scale = 1.0} : (!many, !many, !many) -> !many loc("many")

  // Keys are not repeated, scores are f32, and the mask comes before the softmax and dropout after.
  // CHECK: quip.matmul {{.*}} (tensor<1x12x8xf16>, tensor<1x8x2xf16>) -> tensor<1x12x2xf32>
  // CHECK: quip.constant dense<2.500000e-01>
  // CHECK: quip.compare le
  // CHECK: %[[SCORES:.*]] = quip.select
  // CHECK: %[[WEIGHTS:.*]] = quip.softmax %[[SCORES]] : tensor<1x6x2x2xf32>
  // CHECK: quip.dropout %[[WEIGHTS]] {probability = 1.0{{.*}}, stream = 5
  // CHECK: quip.matmul {{.*}} -> tensor<1x12x8xf16>
  %6 = quip.attention %grouped, %half, %half {scale = 0.25, causal, dropout = 1.0, stream = 5 : si64}
      : (!grouped, !half, !half) -> !grouped loc("everything")
  quip.write @loss, %6 : !grouped
  return
}
