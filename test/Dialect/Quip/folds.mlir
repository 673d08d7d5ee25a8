// RUN: quipc-opt %s --quip-simplify | FileCheck %s

// CHECK-LABEL: @views_that_cancel
// CHECK-NEXT: return %arg0, %arg0, %arg0, %arg0
func.func @views_that_cancel(%x: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>) {
  %flat = quip.reshape %x : tensor<2x3xf32> -> tensor<6xf32>
  %0 = quip.reshape %flat : tensor<6xf32> -> tensor<2x3xf32>
  %turned = quip.transpose %x [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  %1 = quip.transpose %turned [1, 0] : tensor<3x2xf32> -> tensor<2x3xf32>
  %2 = quip.slice %x dim 0 from 0 step 1 : tensor<2x3xf32> -> tensor<2x3xf32>
  %3 = quip.concat %x dim 1 : tensor<2x3xf32> -> tensor<2x3xf32>
  return %0, %1, %2, %3 : tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>
}

// All sizes are equal, so only the permutation can tell a wrong order.
// CHECK-LABEL: @transposes_compose
// CHECK-NEXT: quip.transpose %arg0 [1, 2, 0]
// CHECK-NEXT: return
func.func @transposes_compose(%x: tensor<2x2x2xf32>) -> tensor<2x2x2xf32> {
  %0 = quip.transpose %x [1, 0, 2] : tensor<2x2x2xf32> -> tensor<2x2x2xf32>
  %1 = quip.transpose %0 [0, 2, 1] : tensor<2x2x2xf32> -> tensor<2x2x2xf32>
  return %1 : tensor<2x2x2xf32>
}

// CHECK-LABEL: @identities
// CHECK-NEXT: return %arg0
func.func @identities(%x: tensor<2xf32>, %y: tensor<2xf32>, %c: tensor<2xi1>) -> tensor<2xf32> {
  %zero = quip.constant dense<0.0> : tensor<2xf32>
  %one = quip.constant dense<1.0> : tensor<2xf32>
  %true = quip.constant dense<true> : tensor<2xi1>
  %0 = quip.add %zero, %x : tensor<2xf32>
  %1 = quip.mul %one, %0 : tensor<2xf32>
  %2 = quip.sub %1, %zero : tensor<2xf32>
  %3 = quip.div %2, %one : tensor<2xf32>
  %always = quip.or %c, %true : tensor<2xi1>
  %4 = quip.select %always, %3, %y : tensor<2xf32>
  %5 = quip.select %c, %4, %x : tensor<2xf32>
  return %5 : tensor<2xf32>
}

// 0 * NaN is NaN, and an integer's 1 is not all ones.
// CHECK-LABEL: @not_identities
// CHECK: quip.mul
// CHECK: quip.sub
// CHECK: quip.div
// CHECK: quip.and
func.func @not_identities(%x: tensor<2xf32>, %i: tensor<2xi64>) -> (tensor<2xf32>, tensor<2xi64>) {
  %zero = quip.constant dense<0.0> : tensor<2xf32>
  %one = quip.constant dense<1.0> : tensor<2xf32>
  %bit = quip.constant dense<1> : tensor<2xi64>
  %0 = quip.mul %x, %zero : tensor<2xf32>
  %1 = quip.sub %zero, %0 : tensor<2xf32>
  %2 = quip.div %one, %1 : tensor<2xf32>
  %3 = quip.and %i, %bit : tensor<2xi64>
  return %2, %3 : tensor<2xf32>, tensor<2xi64>
}

// Integers are exact beyond 2^53 and wrap; floats round to their type.
// CHECK-LABEL: @constants
// CHECK-DAG: dense<9007199254740995> : tensor<i64>
// CHECK-DAG: dense<144> : tensor<ui8>
// CHECK-DAG: dense<2.560000e+02> : tensor<bf16>
// CHECK-DAG: dense<-2> : tensor<i32>
// CHECK-DAG: dense<2.000000e+02> : tensor<f32>
func.func @constants() -> (tensor<i64>, tensor<ui8>, tensor<bf16>, tensor<i32>, tensor<f32>) {
  %large = quip.constant dense<9007199254740993> : tensor<i64>
  %two = quip.constant dense<2> : tensor<i64>
  %0 = quip.add %large, %two : tensor<i64>
  %byte = quip.constant dense<200> : tensor<ui8>
  %1 = quip.add %byte, %byte : tensor<ui8>
  %coarse = quip.constant dense<256.0> : tensor<bf16>
  %half = quip.constant dense<0.5> : tensor<bf16>
  %2 = quip.add %coarse, %half : tensor<bf16>
  %negative = quip.constant dense<-2.75> : tensor<f32>
  %3 = quip.convert %negative : tensor<f32> -> tensor<i32>
  %4 = quip.convert %byte : tensor<ui8> -> tensor<f32>
  return %0, %1, %2, %3, %4 : tensor<i64>, tensor<ui8>, tensor<bf16>, tensor<i32>, tensor<f32>
}

// CHECK-LABEL: @exact_round_trip
// CHECK-NEXT: return %arg0
func.func @exact_round_trip(%x: tensor<2xbf16>) -> tensor<2xbf16> {
  %0 = quip.convert %x : tensor<2xbf16> -> tensor<2xf32>
  %1 = quip.convert %0 : tensor<2xf32> -> tensor<2xbf16>
  return %1 : tensor<2xbf16>
}

// CHECK-LABEL: @roundings_stay
// CHECK-COUNT-6: quip.convert
func.func @roundings_stay(%x: tensor<2xf32>, %h: tensor<2xf16>) -> (tensor<2xf32>, tensor<2xf32>, tensor<2xf16>) {
  %0 = quip.convert %x : tensor<2xf32> -> tensor<2xbf16>
  %1 = quip.convert %0 : tensor<2xbf16> -> tensor<2xf32>
  %2 = quip.convert %x : tensor<2xf32> -> tensor<2xi64>
  %3 = quip.convert %2 : tensor<2xi64> -> tensor<2xf32>
  %4 = quip.convert %h : tensor<2xf16> -> tensor<2xbf16>
  %5 = quip.convert %4 : tensor<2xbf16> -> tensor<2xf16>
  return %1, %3, %5 : tensor<2xf32>, tensor<2xf32>, tensor<2xf16>
}

// The last sum may be over the one row of a micro-batch.
// CHECK-LABEL: @reductions
// CHECK: %[[MEAN:.*]] = quip.constant dense<3.000000e+00> : tensor<1xf32>
// CHECK: %[[SUM:.*]] = quip.reduce sum
// CHECK: %[[ONE_ROW:.*]] = quip.reduce sum %arg0
// CHECK: return %[[MEAN]], %[[SUM]], %[[ONE_ROW]]
func.func @reductions(%row: tensor<1xf32>) -> (tensor<1xf32>, tensor<1xf32>, tensor<1xf32>) {
  %threes = quip.constant dense<3.0> : tensor<4xf32>
  %0 = quip.reduce mean %threes [0] : tensor<4xf32> -> tensor<1xf32>
  %1 = quip.reduce sum %threes [0] : tensor<4xf32> -> tensor<1xf32>
  %2 = quip.reduce sum %row [0] : tensor<1xf32> -> tensor<1xf32>
  return %0, %1, %2 : tensor<1xf32>, tensor<1xf32>, tensor<1xf32>
}
