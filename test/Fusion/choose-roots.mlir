// RUN: quipc-opt %s --quip-choose-roots | FileCheck %s

!t = tensor<4x4xf32>
quip.state @a internal : !t
quip.state @b internal : !t
quip.state @row internal : tensor<1x4xf32>
quip.state @indices internal : tensor<4x4xi64>
quip.state @heads internal : tensor<2x3x4x4xf32>
quip.state @scores internal : tensor<6x4x4xf32>

// A cheap value is computed again by each user.
// CHECK-LABEL: @cheap_to_repeat
// CHECK: quip.neg %{{[0-9]+}} :
// CHECK: quip.sin {{.*}} {quip.root}
// CHECK: quip.cos {{.*}} {quip.root}
func.func @cheap_to_repeat() {
  %a = quip.read @a : !t
  %0 = quip.neg %a : !t
  %1 = quip.sin %0 : !t
  %2 = quip.cos %0 : !t
  quip.write @a, %1 : !t
  quip.write @b, %2 : !t
  return
}

// CHECK-LABEL: @repeating_reads_more
// CHECK: quip.add {{.*}} {quip.root}
func.func @repeating_reads_more() {
  %a = quip.read @a : !t
  %b = quip.read @b : !t
  %0 = quip.add %a, %b : !t
  %1 = quip.sin %0 : !t
  %2 = quip.cos %0 : !t
  quip.write @a, %1 : !t
  quip.write @b, %2 : !t
  return
}

// CHECK-LABEL: @broadcasts
// CHECK: quip.exp {{.*}} {quip.root}
// CHECK: quip.neg %{{[0-9]+}} :
func.func @broadcasts() {
  %row = quip.read @row : tensor<1x4xf32>
  %costly = quip.exp %row : tensor<1x4xf32>
  %cheap = quip.neg %row : tensor<1x4xf32>
  %0 = quip.broadcast %costly : tensor<1x4xf32> -> !t
  %1 = quip.broadcast %cheap : tensor<1x4xf32> -> !t
  %2 = quip.mul %0, %1 : !t
  quip.write @a, %2 : !t
  return
}

// CHECK-LABEL: @transposes_are_strides
// CHECK-NOT: quip.copy
// CHECK: quip.tanh {{.*}} {quip.root}
// CHECK-NEXT: quip.transpose %{{[0-9]+}} [1, 0] :
// CHECK-NEXT: quip.matmul
func.func @transposes_are_strides() {
  %a = quip.read @a : !t
  %0 = quip.tanh %a : !t
  %1 = quip.transpose %0 [1, 0] : !t -> !t
  %2 = quip.matmul %0, %1 : (!t, !t) -> !t
  quip.write @b, %2 : !t
  return
}

// No stride describes this batch. Both operands share one copy.
// CHECK-LABEL: @views_that_need_a_copy
// CHECK: %[[COPY:.*]] = quip.copy {{.*}} {quip.root}
// CHECK-NOT: quip.copy
// CHECK: quip.matmul
func.func @views_that_need_a_copy() {
  %heads = quip.read @heads : tensor<2x3x4x4xf32>
  %0 = quip.transpose %heads [1, 0, 2, 3] : tensor<2x3x4x4xf32> -> tensor<3x2x4x4xf32>
  %1 = quip.reshape %0 : tensor<3x2x4x4xf32> -> tensor<6x4x4xf32>
  %2 = quip.matmul %1, %1 : (tensor<6x4x4xf32>, tensor<6x4x4xf32>) -> tensor<6x4x4xf32>
  quip.write @scores, %2 : tensor<6x4x4xf32>
  return
}

// A scatter adds in place, so it must not be given a state or a value that is needed again.
// CHECK-LABEL: @scatters
// CHECK: %[[COPY:.*]] = quip.copy
// CHECK-NEXT: %[[FIRST:.*]] = quip.scatter_add %[[COPY]][
// CHECK-NEXT: %[[SECOND:.*]] = quip.scatter_add %[[FIRST]][
// CHECK-NEXT: %[[ANOTHER:.*]] = quip.copy %[[SECOND]]
// CHECK-NEXT: quip.scatter_add %[[ANOTHER]][
func.func @scatters() {
  %a = quip.read @a : !t
  %i = quip.read @indices : tensor<4x4xi64>
  %0 = quip.scatter_add %a[%i], %a dim 0 : (!t, tensor<4x4xi64>, !t) -> !t
  %1 = quip.scatter_add %0[%i], %a dim 0 : (!t, tensor<4x4xi64>, !t) -> !t
  %2 = quip.scatter_add %1[%i], %1 dim 0 : (!t, tensor<4x4xi64>, !t) -> !t
  quip.write @b, %2 : !t
  return
}

// CHECK-LABEL: @one_value_in_two_states
// CHECK: %[[VALUE:.*]] = quip.neg
// CHECK: quip.write @a, %[[VALUE]]
// CHECK: %[[COPY:.*]] = quip.copy %[[VALUE]]
// CHECK: quip.write @b, %[[COPY]]
func.func @one_value_in_two_states() {
  %a = quip.read @a : !t
  %0 = quip.neg %a : !t
  quip.write @a, %0 : !t
  quip.write @b, %0 : !t
  return
}

quip.state @filter internal : tensor<4096x4xbf16>
quip.state @tokens internal : tensor<1024x4096xf32>

// Every row would load this column an element at a time.
// CHECK-LABEL: @tap_of_a_filter
// CHECK: %[[TAP:.*]] = quip.slice
// CHECK-NEXT: %[[DENSE:.*]] = quip.copy %[[TAP]] {quip.root}
// CHECK-NEXT: quip.convert %[[DENSE]] :
func.func @tap_of_a_filter() {
  %filter = quip.read @filter : tensor<4096x4xbf16>
  %tokens = quip.read @tokens : tensor<1024x4096xf32>
  %0 = quip.slice %filter dim 1 from 3 step 1 : tensor<4096x4xbf16> -> tensor<4096x1xbf16>
  %1 = quip.convert %0 : tensor<4096x1xbf16> -> tensor<4096x1xf32>
  %2 = quip.reshape %1 : tensor<4096x1xf32> -> tensor<1x4096xf32>
  %3 = quip.broadcast %2 : tensor<1x4096xf32> -> tensor<1024x4096xf32>
  %4 = quip.mul %tokens, %3 : tensor<1024x4096xf32>
  quip.write @tokens, %4 : tensor<1024x4096xf32>
  return
}
