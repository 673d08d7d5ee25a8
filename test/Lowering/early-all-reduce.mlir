// An all-reduce starts as soon as its data is complete, also where that is a temporary which others have used.
// RUN: quipc-opt %s --qexec-expand-programs | FileCheck %s

!v = memref<4xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}
quip.program "step" [@reduce]

// CHECK-LABEL: func.func @step
// CHECK: qexec.launch
// CHECK-NOT: qexec.launch
// CHECK: qexec.all_reduce
// CHECK: qexec.launch
func.func @reduce() {
  %data_bytes = qexec.buffer 16
  %written = qexec.view %data_bytes : !v
  %0 = qexec.launch @k outs(%written : !v)
  %other_bytes = qexec.buffer 16
  %other = qexec.view %other_bytes : !v
  %1 = qexec.launch @k outs(%other : !v)
  %data = qexec.view %data_bytes : !v
  %2 = qexec.all_reduce sum (%data : !v)
  return
}
