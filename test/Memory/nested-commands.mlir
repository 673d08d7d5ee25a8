// A command touches all that its alternatives, or its epilogue and its workspace, touch.
// RUN: quipc-opt %s --qexec-order-hazards --qexec-verify-races | FileCheck %s
// RUN: quipc-opt %s --verify-diagnostics --qexec-verify-races

!v = memref<1x1xf32>
!t = tensor<1x1xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}

// CHECK-LABEL: func.func @alternative_reads
// CHECK: %[[FIRST:.*]] = qexec.choice
// CHECK: qexec.launch @k {{.*}} after(%[[FIRST]])
// CHECK-NEXT: return
func.func @alternative_reads() {
  %x_bytes = qexec.buffer 4 in 4 at 0
  %x = qexec.view %x_bytes : !v
  %read_bytes = qexec.buffer 4 in 4 at 4
  %read = qexec.view %read_bytes : !v
  %written_bytes = qexec.buffer 4 in 4 at 8
  %written = qexec.view %written_bytes : !v
  // expected-note @below {{this is the other one}}
  %first = qexec.choice {
    %0 = qexec.launch @k outs(%x : !v)
  }, {
    %0 = qexec.launch @k outs(%x : !v)
    %1 = qexec.launch @k ins(%read : !v) outs(%written : !v)
  }
  // expected-error @below {{races with an earlier command}}
  %last = qexec.launch @k outs(%read : !v)
  return
}

// CHECK-LABEL: func.func @alternative_writes
// CHECK: %[[FIRST:.*]] = qexec.choice
// CHECK: qexec.launch @k {{.*}} after(%[[FIRST]])
// CHECK-NEXT: return
func.func @alternative_writes() {
  %x_bytes = qexec.buffer 4 in 4 at 0
  %x = qexec.view %x_bytes : !v
  %read_bytes = qexec.buffer 4 in 4 at 4
  %read = qexec.view %read_bytes : !v
  %written_bytes = qexec.buffer 4 in 4 at 8
  %written = qexec.view %written_bytes : !v
  %other_bytes = qexec.buffer 4 in 4 at 12
  %other = qexec.view %other_bytes : !v
  // expected-note @below {{this is the other one}}
  %first = qexec.choice {
    %0 = qexec.launch @k outs(%x : !v)
  }, {
    %0 = qexec.launch @k outs(%x : !v)
    %1 = qexec.launch @k ins(%read : !v) outs(%written : !v)
  }
  // expected-error @below {{races with an earlier command}}
  %last = qexec.launch @k ins(%written : !v) outs(%other : !v)
  return
}

// CHECK-LABEL: func.func @epilogue_reads
// CHECK: %[[FIRST:.*]] = qexec.call
// CHECK: qexec.launch @k {{.*}} after(%[[FIRST]])
// CHECK-NEXT: return
func.func @epilogue_reads() {
  %x_bytes = qexec.buffer 4 in 4 at 0
  %x = qexec.view %x_bytes : !v
  %y_bytes = qexec.buffer 4 in 4 at 4
  %y = qexec.view %y_bytes : !v
  %space_bytes = qexec.buffer 4 in 4 at 8
  %space = qexec.view %space_bytes : !v
  %read_bytes = qexec.buffer 4 in 4 at 12
  %read = qexec.view %read_bytes : !v
  %written_bytes = qexec.buffer 4 in 4 at 16
  %written = qexec.view %written_bytes : !v
  // expected-note @below {{this is the other one}}
  %first = qexec.call ins(%x, %x : !v, !v) outs(%y : !v) workspace(%space : !v) {
  ^bb0(%a: !t, %b: !t):
    %0 = quip.matmul %a, %b : (!t, !t) -> !t
  } epilogue {
    %0 = qexec.launch @k ins(%y, %read : !v, !v) outs(%written : !v)
  }
  // expected-error @below {{races with an earlier command}}
  %last = qexec.launch @k outs(%read : !v)
  return
}

// CHECK-LABEL: func.func @epilogue_writes
// CHECK: %[[FIRST:.*]] = qexec.call
// CHECK: qexec.launch @k {{.*}} after(%[[FIRST]])
// CHECK-NEXT: return
func.func @epilogue_writes() {
  %x_bytes = qexec.buffer 4 in 4 at 0
  %x = qexec.view %x_bytes : !v
  %y_bytes = qexec.buffer 4 in 4 at 4
  %y = qexec.view %y_bytes : !v
  %space_bytes = qexec.buffer 4 in 4 at 8
  %space = qexec.view %space_bytes : !v
  %read_bytes = qexec.buffer 4 in 4 at 12
  %read = qexec.view %read_bytes : !v
  %written_bytes = qexec.buffer 4 in 4 at 16
  %written = qexec.view %written_bytes : !v
  %other_bytes = qexec.buffer 4 in 4 at 20
  %other = qexec.view %other_bytes : !v
  // expected-note @below {{this is the other one}}
  %first = qexec.call ins(%x, %x : !v, !v) outs(%y : !v) workspace(%space : !v) {
  ^bb0(%a: !t, %b: !t):
    %0 = quip.matmul %a, %b : (!t, !t) -> !t
  } epilogue {
    %0 = qexec.launch @k ins(%y, %read : !v, !v) outs(%written : !v)
  }
  // expected-error @below {{races with an earlier command}}
  %last = qexec.launch @k ins(%written : !v) outs(%other : !v)
  return
}

// CHECK-LABEL: func.func @workspace
// CHECK: %[[FIRST:.*]] = qexec.call
// CHECK: qexec.launch @k {{.*}} after(%[[FIRST]])
// CHECK-NEXT: return
func.func @workspace() {
  %x_bytes = qexec.buffer 4 in 4 at 0
  %x = qexec.view %x_bytes : !v
  %y_bytes = qexec.buffer 4 in 4 at 4
  %y = qexec.view %y_bytes : !v
  %space_bytes = qexec.buffer 4 in 4 at 8
  %space = qexec.view %space_bytes : !v
  %read_bytes = qexec.buffer 4 in 4 at 12
  %read = qexec.view %read_bytes : !v
  %written_bytes = qexec.buffer 4 in 4 at 16
  %written = qexec.view %written_bytes : !v
  %other_bytes = qexec.buffer 4 in 4 at 20
  %other = qexec.view %other_bytes : !v
  // expected-note @below {{this is the other one}}
  %first = qexec.call ins(%x, %x : !v, !v) outs(%y : !v) workspace(%space : !v) {
  ^bb0(%a: !t, %b: !t):
    %0 = quip.matmul %a, %b : (!t, !t) -> !t
  } epilogue {
    %0 = qexec.launch @k ins(%y, %read : !v, !v) outs(%written : !v)
  }
  // expected-error @below {{races with an earlier command}}
  %last = qexec.launch @k ins(%space : !v) outs(%other : !v)
  return
}

// CHECK-LABEL: func.func @only_readers
// CHECK-NOT: after
func.func @only_readers() {
  %x_bytes = qexec.buffer 4 in 4 at 0
  %x = qexec.view %x_bytes : !v
  %read_bytes = qexec.buffer 4 in 4 at 4
  %read = qexec.view %read_bytes : !v
  %written_bytes = qexec.buffer 4 in 4 at 8
  %written = qexec.view %written_bytes : !v
  %other_bytes = qexec.buffer 4 in 4 at 12
  %other = qexec.view %other_bytes : !v
  %first = qexec.choice {
    %0 = qexec.launch @k outs(%x : !v)
  }, {
    %0 = qexec.launch @k outs(%x : !v)
    %1 = qexec.launch @k ins(%read : !v) outs(%written : !v)
  }
  %last = qexec.launch @k ins(%read : !v) outs(%other : !v)
  return
}
