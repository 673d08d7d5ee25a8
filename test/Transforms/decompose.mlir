// RUN: quipc-opt %s --quip-decompose --quip-simplify | FileCheck %s --implicit-check-not="reduce mean" \
// RUN:   --implicit-check-not=quip.gather --implicit-check-not=quip.cumsum

// RUN: quipc-opt %s --quip-decompose | FileCheck %s --check-prefix=ALONE --implicit-check-not=quip.softmax \
// RUN:   --implicit-check-not=quip.log_softmax --implicit-check-not=quip.normalize --implicit-check-not=quip.cross_entropy \
// RUN:   --implicit-check-not=quip.cumsum --implicit-check-not="reduce mean"
// ALONE: quip.reduce max %arg0 [1]
// ALONE: quip.exp

// The maximum comes off first, so that nothing overflows.
// CHECK-LABEL: @softmax
// CHECK: quip.reduce max %arg0 [1]
// CHECK: %[[SHIFTED:.*]] = quip.sub %arg0
// CHECK: %[[EXP:.*]] = quip.exp %[[SHIFTED]]
// CHECK: quip.reduce sum %[[EXP]] [1]
// CHECK: quip.div {{.*}} : tensor<2x1xf32>
// CHECK: quip.mul %[[EXP]]
func.func @softmax(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %0 = quip.softmax %x : tensor<2x5xf32>
  return %0 : tensor<2x5xf32>
}

// Not the logarithm of a softmax, which may have underflowed.
// CHECK-LABEL: @log_softmax
// CHECK: %[[SHIFTED:.*]] = quip.sub %arg0
// CHECK: quip.log {{.*}} : tensor<2x1xf32>
// CHECK: quip.sub %[[SHIFTED]]
func.func @log_softmax(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %0 = quip.log_softmax %x : tensor<2x5xf32>
  return %0 : tensor<2x5xf32>
}

// The variance is of centered values, which does not cancel.
// CHECK-LABEL: @normalize
// CHECK: %[[EPSILON:.*]] = quip.constant dense<2.500000e-01>
// CHECK: %[[CENTERED:.*]] = quip.sub %arg0
// CHECK: quip.mul %[[CENTERED]], %[[CENTERED]]
// CHECK: %[[VARIANCE:.*]] = quip.add %{{.*}}, %[[EPSILON]]
// CHECK: quip.rsqrt %[[VARIANCE]]
// CHECK: quip.mul %[[CENTERED]]
func.func @normalize(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %0 = quip.normalize %x {epsilon = 0.25} : tensor<2x5xf32>
  return %0 : tensor<2x5xf32>
}

// A select picks the logit: a product with the mask would give NaN at -inf.
// CHECK-LABEL: @cross_entropy
// CHECK: %[[MAX:.*]] = quip.reduce max %arg0
// CHECK: %[[IS_LABEL:.*]] = quip.compare eq
// CHECK: %[[LOGIT:.*]] = quip.select %[[IS_LABEL]], %arg0
// CHECK: %[[PICKED:.*]] = quip.reduce sum %[[LOGIT]]
// CHECK: %[[SHIFTED:.*]] = quip.sub %[[PICKED]], %[[MAX]]
// CHECK: %[[LOG:.*]] = quip.log
// CHECK: quip.sub %[[LOG]], %[[SHIFTED]]
func.func @cross_entropy(%x: tensor<2x5xf32>, %labels: tensor<2xi64>) -> tensor<2xf32> {
  %0 = quip.cross_entropy %x, %labels : (tensor<2x5xf32>, tensor<2xi64>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// CHECK-LABEL: @mean
// CHECK: %[[COUNT:.*]] = quip.constant dense<1.000000e+01>
// CHECK: %[[SUM:.*]] = quip.reduce sum %arg0 [0, 2]
// CHECK: quip.div %[[SUM]], %[[COUNT]]
func.func @mean(%x: tensor<2x3x5xf32>) -> tensor<1x3x1xf32> {
  %0 = quip.reduce mean %x [0, 2] : tensor<2x3x5xf32> -> tensor<1x3x1xf32>
  return %0 : tensor<1x3x1xf32>
}

// CHECK-LABEL: @markers
// CHECK-NEXT: return %arg0
func.func @markers(%x: tensor<1x3xf32>) -> tensor<1x3xf32> {
  %0 = quip.stop_gradient %x : tensor<1x3xf32>
  %1 = quip.reduce sum %0 [0] : tensor<1x3xf32> -> tensor<1x3xf32>
  return %1 : tensor<1x3xf32>
}

// Earlier blocks count without the block itself, and nothing is quadratic in the length.
// CHECK-LABEL: @long_cumsum
// CHECK-NOT: 130x130
// CHECK: quip.compare lt {{.*}} : tensor<1x3x3xi64>
// CHECK: quip.compare le {{.*}} : tensor<3x64x64xi64>
// CHECK: quip.slice {{.*}} from 0 step 1 : tensor<1x192xi64> -> tensor<1x130xi64>
func.func @long_cumsum(%x: tensor<1x130xi64>) -> tensor<1x130xi64> {
  %0 = quip.cumsum %x : tensor<1x130xi64>
  return %0 : tensor<1x130xi64>
}
