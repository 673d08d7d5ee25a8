// RUN: quipc-opt %s --qexec-order-hazards --qexec-verify-races | FileCheck %s
// RUN: quipc-opt %s --verify-diagnostics --qexec-verify-races

// Links are ordered even if they share no memory.
// CHECK: %[[SEND:.*]] = qexec.send
// CHECK: qexec.receive {{.*}} after(%[[SEND]])
func.func @step() {
  %0 = qexec.buffer 8 in 4 at 0
  %1 = qexec.buffer 8 in 4 at 256
  %sent = qexec.view %0 : memref<8xi8>
  %received = qexec.view %1 : memref<8xi8>
  %2 = qexec.send 0 phase 0 (%sent : memref<8xi8>)
  // expected-error @below {{does not wait for the link before it}}
  %3 = qexec.receive 1 phase 0 (%received : memref<8xi8>)
  return
}
