// When a result may take the memory of a state or of an operand.
// RUN: quipc-opt %s --quip-choose-roots --quip-fuse --quip-lay-out-state --convert-quip-to-qexec \
// RUN:   | FileCheck %s --implicit-check-not=qexec.buffer

!t = tensor<4x4xf32>
quip.state @a frozen : !t
quip.state @b frozen : !t
quip.state @indices input {copies = 2 : si64} : tensor<4x4xi64>
quip.state @slab internal : tensor<32xf32>
quip.state @part internal {slab = @slab, start = 16 : si64} : !t

// CHECK-LABEL: @update_in_place
// CHECK: %[[A:.*]] = qexec.buffer 64 in 7
// CHECK-NEXT: qexec.view %[[A]]
// CHECK-NEXT: qexec.view %[[A]]
// CHECK-NEXT: qexec.launch
// CHECK-NEXT: return
func.func @update_in_place() {
  %a = quip.read @a : !t
  %0 = quip.neg %a : !t
  quip.write @a, %0 : !t
  return
}

// CHECK-LABEL: @read_elsewhere
// CHECK: %[[A:.*]] = qexec.buffer 64 in 7
// CHECK: %[[NEW:.*]] = qexec.buffer 64{{$}}
// CHECK: qexec.launch
// CHECK-NEXT: qexec.view %[[NEW]]
// CHECK-NEXT: qexec.view %[[A]]
// CHECK-NEXT: qexec.launch
func.func @read_elsewhere() {
  %a = quip.read @a : !t
  %0 = quip.transpose %a [1, 0] : !t -> !t
  %1 = quip.add %a, %0 : !t
  quip.write @a, %1 : !t
  return
}

// The product still needs the old value, which it reads under the slab's other name.
// CHECK-LABEL: @old_value_needed_later
// CHECK: %[[SLAB:.*]] = qexec.buffer 128 in 1 at 0
// CHECK: qexec.buffer 64 in 1 at 64
// CHECK: %[[NEW:.*]] = qexec.buffer 128{{$}}
// CHECK: qexec.buffer 64 in 8
// CHECK: qexec.buffer {{[0-9]+$}}
// CHECK: quip.matmul
// CHECK-NEXT: }
// CHECK-NEXT: qexec.view %[[NEW]]
// CHECK-NEXT: qexec.view %[[SLAB]]
// CHECK-NEXT: qexec.launch
func.func @old_value_needed_later() {
  %slab = quip.read @slab : tensor<32xf32>
  %part = quip.read @part : !t
  %0 = quip.neg %slab : tensor<32xf32>
  %1 = quip.matmul %part, %part : (!t, !t) -> !t
  quip.write @slab, %0 : tensor<32xf32>
  quip.write @b, %1 : !t
  return
}

// A tied weight's gradient: both add to the state itself.
// CHECK-LABEL: @accumulate_in_place
// CHECK: qexec.buffer 64 in 7
// CHECK: %[[TOTAL:.*]] = qexec.buffer 64 in 8
// CHECK: qexec.buffer 128 in 2 at 0 per_micro_batch
// CHECK: %[[ADDEND:.*]] = qexec.view %[[TOTAL]]
// CHECK: %[[OUTPUT:.*]] = qexec.view %[[TOTAL]]
// CHECK: qexec.buffer {{[0-9]+$}}
// CHECK: qexec.call ins(%{{.*}}, %{{.*}}, %[[ADDEND]] : {{.*}} outs(%[[OUTPUT]]
// CHECK: quip.matmul %arg0, %arg1 plus %arg2
// CHECK: %[[TARGET:.*]] = qexec.view %[[TOTAL]]
// CHECK-NEXT: qexec.launch @scatter{{.*}} outs(%[[TARGET]]
// CHECK-NEXT: return
func.func @accumulate_in_place() {
  %a = quip.read @a : !t
  %total = quip.read @b : !t
  %i = quip.read @indices : tensor<4x4xi64>
  %0 = quip.matmul %a, %a plus %total : (!t, !t, !t) -> !t
  %1 = quip.scatter_add %0[%i], %a dim 0 : (!t, tensor<4x4xi64>, !t) -> !t
  quip.write @b, %1 : !t
  return
}

// A scatter into a state makes no pass over the rest of it.
// CHECK-LABEL: @scatter_in_place
// CHECK-COUNT-3: qexec.buffer
// CHECK-NOT: qexec.launch
// CHECK: qexec.launch @scatter
// CHECK-NEXT: return
func.func @scatter_in_place() {
  %a = quip.read @a : !t
  %total = quip.read @b : !t
  %i = quip.read @indices : tensor<4x4xi64>
  %0 = quip.scatter_add %total[%i], %a dim 0 : (!t, tensor<4x4xi64>, !t) -> !t
  quip.write @b, %0 : !t
  return
}

// The activation overwrites the first product. A product never overwrites a factor.
// CHECK-LABEL: @temporaries
// CHECK: %[[A:.*]] = qexec.buffer 64 in 7
// CHECK: %[[FIRST:.*]] = qexec.buffer 64{{$}}
// CHECK: qexec.buffer {{[0-9]+$}}
// CHECK: quip.matmul
// CHECK-NEXT: }
// CHECK-NEXT: qexec.view %[[FIRST]]
// CHECK-NEXT: qexec.view %[[FIRST]]
// CHECK-NEXT: qexec.launch
// CHECK: %[[SECOND:.*]] = qexec.buffer 64{{$}}
// CHECK: qexec.buffer {{[0-9]+$}}
// CHECK: quip.matmul
// CHECK-NEXT: }
// CHECK-NEXT: qexec.view %[[SECOND]]
// CHECK-NEXT: qexec.view %[[A]]
func.func @temporaries() {
  %a = quip.read @a : !t
  %0 = quip.matmul %a, %a : (!t, !t) -> !t
  %1 = quip.tanh %0 : !t
  %2 = quip.matmul %1, %a : (!t, !t) -> !t
  quip.write @a, %2 : !t
  return
}

// The product dies in the kernel that stores the negation, but only feeds the sums.
// CHECK-LABEL: @not_over_an_unrelated_input
// CHECK-COUNT-4: qexec.buffer
// CHECK: quip.matmul
// CHECK-COUNT-2: qexec.buffer
// CHECK: quip.matmul
// CHECK-NEXT: }
// CHECK-NEXT: qexec.buffer 64{{$}}
// CHECK-NEXT: qexec.buffer 16 in
// CHECK: qexec.launch
// CHECK-COUNT-2: qexec.buffer
// CHECK: quip.matmul
quip.state @sums internal : tensor<1x4xf32>
quip.state @out internal : !t
func.func @not_over_an_unrelated_input() {
  %a = quip.read @a : !t
  %b = quip.read @b : !t
  %0 = quip.matmul %a, %b : (!t, !t) -> !t
  %1 = quip.matmul %b, %a : (!t, !t) -> !t
  %2 = quip.neg %1 : !t
  %3 = quip.mul %0, %2 : !t
  %4 = quip.reduce sum %3 [0] : !t -> tensor<1x4xf32>
  %5 = quip.matmul %2, %1 : (!t, !t) -> !t
  quip.write @sums, %4 : tensor<1x4xf32>
  quip.write @out, %5 : !t
  return
}
