// RUN: quipc-opt %s --quip-choose-roots --quip-fuse --quip-lay-out-state --convert-quip-to-qexec \
// RUN:   | FileCheck %s --implicit-check-not=qexec.launch --implicit-check-not=qexec.all_reduce

!t = tensor<4xf32>
!large = tensor<20000000xf32>
quip.state @a internal : !t
quip.state @b internal : !t
quip.state @votes internal : tensor<3xf64>
quip.state @gradients internal : !large

// CHECK-LABEL: @in_place
// CHECK-COUNT-2: qexec.buffer 16 in 1 at 0
// CHECK: qexec.all_reduce max(%{{.*}} : memref<4xf32>)
// CHECK-NEXT: return
func.func @in_place() {
  %a = quip.read @a : !t
  %0 = quip.all_reduce max %a : !t
  quip.write @a, %0 : !t
  return
}

// Buckets of 32 MiB are buffers of their own, so each can leave as soon as it is complete.
// CHECK-LABEL: @buckets
// CHECK: qexec.buffer 80000000 in 1 at [[#START:]]
// CHECK-NEXT: qexec.buffer 33554432 in 1 at [[#START]]
// CHECK: qexec.buffer 33554432 in 1 at [[#START + 33554432]]
// CHECK: qexec.buffer 12891136 in 1 at [[#START + 67108864]]
// CHECK-COUNT-2: qexec.all_reduce sum(%{{.*}} : memref<8388608xf32>)
// CHECK-NEXT: qexec.all_reduce sum(%{{.*}} : memref<3222784xf32>)
func.func @buckets() {
  %0 = quip.read @gradients : !large
  %1 = quip.all_reduce sum %0 : !large
  quip.write @gradients, %1 : !large
  return
}

// The operand is copied to where the result belongs, and keeps its value.
// CHECK-LABEL: @other_state
// CHECK: qexec.launch
// CHECK-NEXT: %[[BUCKET:.*]] = qexec.buffer 16 in 1 at 256
// CHECK-NEXT: %[[DATA:.*]] = qexec.view %[[BUCKET]]
// CHECK-NEXT: qexec.all_reduce sum(%[[DATA]]
func.func @other_state() {
  %a = quip.read @a : !t
  %0 = quip.all_reduce sum %a : !t
  quip.write @b, %0 : !t
  return
}

// CHECK-LABEL: @other_uses
// CHECK: %[[OWN:.*]] = qexec.buffer 16 in 1 at 0
// CHECK: %[[COPY:.*]] = qexec.buffer 16{{$}}
// CHECK: qexec.launch
// CHECK-NEXT: %[[DATA:.*]] = qexec.view %[[COPY]]
// CHECK-NEXT: qexec.all_reduce sum(%[[DATA]]
// CHECK-DAG: qexec.view %[[OWN]]
// CHECK-DAG: qexec.view %[[COPY]]
// CHECK: qexec.launch
func.func @other_uses() {
  %a = quip.read @a : !t
  %0 = quip.all_reduce sum %a : !t
  %1 = quip.div %a, %0 : !t
  quip.write @b, %1 : !t
  return
}

// A value that nothing else needs is not copied.
// CHECK-LABEL: @temporary
// CHECK: %[[VOTES:.*]] = qexec.buffer 24{{$}}
// CHECK: qexec.launch
// CHECK-NEXT: %[[DATA:.*]] = qexec.view %[[VOTES]]
// CHECK-NEXT: qexec.agree(%[[DATA]]
// CHECK-NEXT: qexec.view %[[VOTES]]
// CHECK: qexec.launch
func.func @temporary() {
  %0 = quip.read @votes : tensor<3xf64>
  %1 = quip.neg %0 : tensor<3xf64>
  %2 = quip.agree %1 : tensor<3xf64>
  %3 = quip.sqrt %2 : tensor<3xf64>
  quip.write @votes, %3 : tensor<3xf64>
  return
}
