// A scatter runs beside the kernel that makes the next gradient, which so must not take its memory.
// RUN: quipc-opt %s --qexec-expand-programs --qexec-pack-buffers --qexec-order-hazards --qexec-verify-races \
// RUN:   | FileCheck %s

!whole = memref<128xf32>
!shard = memref<64xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}
quip.program "step" [@backward]

// CHECK-LABEL: func.func @step
// CHECK: %[[FIRST:.*]] = qexec.launch
// CHECK: %[[SCATTER:.*]] = qexec.reduce_scatter{{.*}} after(%[[FIRST]]) {qexec.overlapped = 2
// CHECK: %[[SECOND:.*]] = qexec.launch @k outs(%{{[0-9]+}} : memref<128xf32>){{$}}
// CHECK: qexec.reduce_scatter{{.*}} after(%[[SECOND]], %[[SCATTER]])
func.func @backward() {
  %a_bytes = qexec.buffer 512
  %a = qexec.view %a_bytes : !whole
  %0 = qexec.launch @k outs(%a : !whole)
  %a_shard_bytes = qexec.buffer 256 in 0 at 0
  %a_shard = qexec.view %a_shard_bytes : !shard
  %1 = qexec.reduce_scatter (%a : !whole) to (%a_shard : !shard)
  %b_bytes = qexec.buffer 512
  %b = qexec.view %b_bytes : !whole
  %2 = qexec.launch @k outs(%b : !whole)
  %b_shard_bytes = qexec.buffer 256 in 0 at 256
  %b_shard = qexec.view %b_shard_bytes : !shard
  %3 = qexec.reduce_scatter (%b : !whole) to (%b_shard : !shard)
  return
}
