// Each function has exactly the fusions that it lists.
// RUN: quipc-opt %s --quip-decompose --quip-choose-roots -o %t
// RUN: quipc-opt %t --quip-fuse | FileCheck %s --implicit-check-not=quip.fusion --implicit-check-not=quip.root

!t = tensor<4x4xf32>
quip.state @a internal : !t
quip.state @b internal : !t
quip.state @row internal : tensor<1x4xf32>
quip.state @indices internal : tensor<4x4xi64>
quip.state @tall internal : tensor<40x4xf32>
quip.state @wide internal : tensor<4x40xf32>
quip.state @other_wide internal : tensor<4x40xf32>
quip.state @column internal : tensor<4x1xf32>
quip.state @other_column internal : tensor<4x1xf32>

// Neither the maximum nor the sum reaches memory.
// CHECK-LABEL: @softmax
// CHECK: quip.fusion(%{{[0-9]+}}) rows 4 columns 4 chunk 1 [element] :
func.func @softmax() {
  %a = quip.read @a : !t
  %0 = quip.tanh %a : !t
  %1 = quip.softmax %0 : !t
  quip.write @b, %1 : !t
  return
}

// CHECK-LABEL: @siblings_share_a_read
// CHECK: quip.fusion(%{{[0-9]+}}) rows 1 columns 16 chunk 1 [element, element]
func.func @siblings_share_a_read() {
  %a = quip.read @a : !t
  %0 = quip.sin %a : !t
  %1 = quip.cos %a : !t
  quip.write @a, %0 : !t
  quip.write @b, %1 : !t
  return
}

// As a head's chunks share their labels. Joined, they would all be live at once.
// CHECK-LABEL: @large_siblings_with_small_results_stay_apart
// CHECK-COUNT-2: quip.fusion({{.*}}) rows 4 columns 40
func.func @large_siblings_with_small_results_stay_apart() {
  %shared = quip.read @column : tensor<4x1xf32>
  %a = quip.read @wide : tensor<4x40xf32>
  %0 = quip.reduce sum %a [1] : tensor<4x40xf32> -> tensor<4x1xf32>
  %1 = quip.mul %0, %shared : tensor<4x1xf32>
  %b = quip.read @other_wide : tensor<4x40xf32>
  %2 = quip.reduce sum %b [1] : tensor<4x40xf32> -> tensor<4x1xf32>
  %3 = quip.mul %2, %shared : tensor<4x1xf32>
  quip.write @column, %1 : tensor<4x1xf32>
  quip.write @other_column, %3 : tensor<4x1xf32>
  return
}

// Another thread computes that element.
// CHECK-LABEL: @transposed_read
// CHECK: %[[SOFTMAX:.*]] = quip.fusion
// CHECK: quip.fusion(%[[SOFTMAX]])
func.func @transposed_read() {
  %a = quip.read @a : !t
  %0 = quip.softmax %a : !t
  %1 = quip.transpose %0 [1, 0] : !t -> !t
  %2 = quip.add %0, %1 : !t
  quip.write @a, %0 : !t
  quip.write @b, %2 : !t
  return
}

// CHECK-LABEL: @gathered_read
// CHECK: quip.fusion
// CHECK: quip.fusion
// CHECK: quip.gather
func.func @gathered_read() {
  %a = quip.read @a : !t
  %i = quip.read @indices : tensor<4x4xi64>
  %0 = quip.exp %a : !t
  %1 = quip.gather %0[%i] dim 1 : (!t, tensor<4x4xi64>) -> !t
  quip.write @a, %0 : !t
  quip.write @b, %1 : !t
  return
}

// Row i needs the sums of all rows.
// CHECK-LABEL: @row_sums_as_a_row
// CHECK: quip.fusion{{.*}} [row]
// CHECK: quip.fusion{{.*}} [element]
func.func @row_sums_as_a_row() {
  %a = quip.read @a : !t
  %0 = quip.reduce sum %a [1] : !t -> tensor<4x1xf32>
  %1 = quip.reshape %0 : tensor<4x1xf32> -> tensor<1x4xf32>
  %2 = quip.broadcast %1 : tensor<1x4xf32> -> !t
  %3 = quip.div %a, %2 : !t
  quip.write @b, %3 : !t
  return
}

// A column's sum is known only after the last row.
// CHECK-LABEL: @column_sums_feed_elements
// CHECK: quip.fusion{{.*}} rows 4 columns 4 chunk 4 [column]
// CHECK: quip.fusion{{.*}} [element]
func.func @column_sums_feed_elements() {
  %a = quip.read @a : !t
  %0 = quip.reduce sum %a [0] : !t -> tensor<1x4xf32>
  %1 = quip.broadcast %0 : tensor<1x4xf32> -> !t
  %2 = quip.div %a, %1 : !t
  quip.write @b, %2 : !t
  return
}

// CHECK-LABEL: @rows_and_columns
// CHECK: quip.fusion{{.*}} rows 4 columns 4 chunk 4 [element, column]
func.func @rows_and_columns() {
  %a = quip.read @a : !t
  %0 = quip.softmax %a : !t
  %1 = quip.reduce sum %0 [0] : !t -> tensor<1x4xf32>
  quip.write @b, %0 : !t
  quip.write @row, %1 : tensor<1x4xf32>
  return
}

// One block would do all the rows.
// CHECK-LABEL: @one_long_band
// CHECK: quip.fusion{{.*}} chunk 1 [element]
// CHECK: quip.fusion{{.*}} chunk 40 [column]
func.func @one_long_band() {
  %tall = quip.read @tall : tensor<40x4xf32>
  %0 = quip.softmax %tall : tensor<40x4xf32>
  %1 = quip.reduce sum %0 [0] : tensor<40x4xf32> -> tensor<1x4xf32>
  quip.write @tall, %0 : tensor<40x4xf32>
  quip.write @row, %1 : tensor<1x4xf32>
  return
}

// CHECK-LABEL: @product_in_between
// CHECK: quip.matmul
// CHECK: quip.fusion
// CHECK: quip.matmul
// CHECK: quip.fusion
func.func @product_in_between() {
  %a = quip.read @a : !t
  %0 = quip.matmul %a, %a : (!t, !t) -> !t
  %1 = quip.tanh %0 : !t
  %2 = quip.matmul %1, %a : (!t, !t) -> !t
  %3 = quip.add %1, %2 : !t
  quip.write @b, %3 : !t
  return
}

// Its target must be whole before it starts, and before anything reads it.
// CHECK-LABEL: @scatter
// CHECK: quip.fusion()
// CHECK: quip.fusion{{.*}} rows 4 columns 4 chunk 4
// CHECK: quip.sin
// CHECK-NEXT: quip.scatter_add
// CHECK: quip.fusion
// CHECK: quip.neg
func.func @scatter() {
  %a = quip.read @a : !t
  %i = quip.read @indices : tensor<4x4xi64>
  %zero = quip.constant dense<0.0> : !t
  %0 = quip.sin %a : !t
  %1 = quip.scatter_add %zero[%i], %0 dim 0 : (!t, tensor<4x4xi64>, !t) -> !t
  %2 = quip.neg %1 : !t
  quip.write @b, %2 : !t
  return
}
