// RUN: quipc-opt %s --split-input-file --verify-diagnostics --qexec-order-hazards | FileCheck %s

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}
qexec.kernel @copy rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %in: !v, %out: !v):
}

// Readers wait for the writer and not for each other. The next writer waits for
// the readers, which implies the first writer.
// CHECK-LABEL: @diamond
// CHECK: %[[WRITE:.*]] = qexec.launch @fill outs({{[^)]*}}){{$}}
// CHECK: %[[LEFT:.*]] = qexec.launch @copy {{.*}} after(%[[WRITE]])
// CHECK: %[[RIGHT:.*]] = qexec.launch @copy {{.*}} after(%[[WRITE]])
// CHECK: qexec.launch @fill {{.*}} after(%[[RIGHT]], %[[LEFT]])
func.func @diamond() {
  %a_bytes = qexec.buffer 8 in 4 at 0
  %a = qexec.view %a_bytes : !v
  %b_bytes = qexec.buffer 8 in 4 at 8
  %b = qexec.view %b_bytes : !v
  %c_bytes = qexec.buffer 8 in 4 at 16
  %c = qexec.view %c_bytes : !v
  %0 = qexec.launch @fill outs(%a : !v)
  %1 = qexec.launch @copy ins(%a : !v) outs(%b : !v)
  %2 = qexec.launch @copy ins(%a : !v) outs(%c : !v)
  %3 = qexec.launch @fill outs(%a : !v)
  return
}

// Only shared bytes conflict: not neighbours, nor another segment's offsets.
// An edge that nothing needs is dropped.
// CHECK-LABEL: @bytes
// CHECK: %[[LOW:.*]] = qexec.launch @fill outs({{[^)]*}}){{$}}
// CHECK: %[[HIGH:.*]] = qexec.launch @fill outs({{[^)]*}}){{$}}
// CHECK: qexec.launch @fill outs({{[^)]*}}){{$}}
// CHECK: qexec.launch @fill {{.*}} after(%[[HIGH]], %[[LOW]])
func.func @bytes() {
  %low_bytes = qexec.buffer 8 in 4 at 0
  %low = qexec.view %low_bytes : !v
  %high_bytes = qexec.buffer 8 in 4 at 8
  %high = qexec.view %high_bytes : !v
  %elsewhere_bytes = qexec.buffer 8 in 0 at 0
  %elsewhere = qexec.view %elsewhere_bytes : !v
  %across_bytes = qexec.buffer 2 in 4 at 7
  %across = qexec.view %across_bytes : !v
  %0 = qexec.launch @fill outs(%low : !v)
  %1 = qexec.launch @fill outs(%high : !v)
  %2 = qexec.launch @fill outs(%elsewhere : !v) after(%1)
  %3 = qexec.launch @fill outs(%across : !v)
  return
}

// -----

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}

func.func @unpacked() {
  // expected-error @below {{should have been packed}}
  %a_bytes = qexec.buffer 8
  %a = qexec.view %a_bytes : !v
  %0 = qexec.launch @fill outs(%a : !v)
  return
}

// -----

// Copies form a chain for each direction, even where they have no byte in common.
// CHECK-LABEL: @copies
// CHECK: %[[FIRST:.*]] = qexec.host_copy {{.*}} : memref<8xi8>{{$}}
// CHECK: qexec.host_copy {{.*}} : memref<8xi8>{{$}}
// CHECK: qexec.host_copy {{.*}} after(%[[FIRST]]){{$}}
!v = memref<8xi8>
func.func @copies() {
  %a_bytes = qexec.buffer 8 in 4 at 0
  %a = qexec.view %a_bytes : !v
  %b_bytes = qexec.buffer 8 in 4 at 8
  %b = qexec.view %b_bytes : !v
  %x_bytes = qexec.buffer 8 on host in 5 at 0
  %x = qexec.view %x_bytes : !v
  %y_bytes = qexec.buffer 8 on host in 5 at 8
  %y = qexec.view %y_bytes : !v
  %z_bytes = qexec.buffer 8 on host in 5 at 16
  %z = qexec.view %z_bytes : !v
  %0 = qexec.host_copy %a to %x : !v
  %1 = qexec.host_copy %y to %b : !v
  %2 = qexec.host_copy %a to %z : !v
  return
}
