// RUN: quipc-opt %s --split-input-file --qexec-park-buffers=live-bytes=2048 | FileCheck %s
// RUN: quipc-opt %s --split-input-file --qexec-park-buffers="live-bytes=2048 host-bytes=1000" \
// RUN:   | FileCheck %s --check-prefix=FULL
// RUN: quipc-opt %s --split-input-file --qexec-park-buffers=live-bytes=2048 --qexec-pack-buffers \
// RUN:   --qexec-order-hazards --qexec-verify-races | FileCheck %s --check-prefix=PACKED

!v = memref<1xi8>

// The buffer that is needed last leaves. It has not changed when it leaves again, so the host has it already.
// CHECK-LABEL: @twice
// CHECK:      qexec.launch @fill outs(%[[A:.*]] :
// CHECK:      %[[HOST:.*]] = qexec.buffer 1024 on host
// CHECK:      %[[THERE:.*]] = qexec.view %[[HOST]]
// CHECK-NEXT: qexec.host_copy %{{.*}} to %[[THERE]]
// CHECK:      qexec.launch @copy
// CHECK:      %[[BACK:.*]] = qexec.buffer 1024{{$}}
// CHECK-NEXT: %[[HERE:.*]] = qexec.view %[[BACK]]
// CHECK-NEXT: %[[THERE:.*]] = qexec.view %[[HOST]]
// CHECK-NEXT: qexec.host_copy %[[THERE]] to %[[HERE]]
// CHECK-NEXT: %[[READ:.*]] = qexec.view %[[BACK]]
// CHECK-NEXT: qexec.launch @copy ins(%[[READ]]
// CHECK-NOT:  on host
// CHECK:      %[[THERE:.*]] = qexec.view %[[HOST]]
// CHECK-NEXT: qexec.host_copy %[[THERE]] to
// CHECK-NOT:  host_copy
// CHECK:      return

// FULL-LABEL: @twice
// FULL-NOT: host_copy
// FULL: return

// PACKED: qexec.arena_bytes = 2048 : i64, qexec.host_arena_bytes = 1024
module attributes {quip.parks} {
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}
qexec.kernel @copy rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %in: !v, %out: !v):
}
func.func @twice() {
  %a_bytes = qexec.buffer 1024
  %a = qexec.view %a_bytes : !v
  %b_bytes = qexec.buffer 1024
  %b = qexec.view %b_bytes : !v
  %c_bytes = qexec.buffer 1024
  %c = qexec.view %c_bytes : !v
  %d_bytes = qexec.buffer 1024
  %d = qexec.view %d_bytes : !v
  %e_bytes = qexec.buffer 1024
  %e = qexec.view %e_bytes : !v
  %state_bytes = qexec.buffer 1 in 0 at 0
  %state = qexec.view %state_bytes : !v
  %0 = qexec.launch @fill outs(%a : !v)
  %1 = qexec.launch @fill outs(%b : !v)
  %2 = qexec.launch @copy ins(%b : !v) outs(%c : !v)
  %3 = qexec.launch @copy ins(%a : !v) outs(%d : !v)
  %4 = qexec.launch @copy ins(%d : !v) outs(%e : !v)
  %5 = qexec.launch @copy ins(%a : !v) outs(%state : !v)
  return
}
}

// -----

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}
qexec.kernel @copy rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %in: !v, %out: !v):
}
quip.state @weight frozen {on_host, staged, segment = 7 : si64, offset = 0 : si64} : tensor<1024xi8>
quip.state @table frozen {on_host, segment = 8 : si64, offset = 0 : si64} : tensor<1024xi8>

// A staged weight arrives beside the kernel before its use. A table is read where it lies.
// CHECK-LABEL: @staged
// CHECK:      qexec.host_copy
// CHECK:      qexec.launch @fill
// CHECK:      qexec.launch @copy
// CHECK-NOT:  host_copy

// It takes none of the host's budget.
// FULL-LABEL: @staged
// FULL: host_copy
func.func @staged() {
  %a_bytes = qexec.buffer 1024
  %a = qexec.view %a_bytes : !v
  %0 = qexec.launch @fill outs(%a : !v)
  %weight_bytes = qexec.buffer 1024 on host in 7 at 0
  %weight = qexec.view %weight_bytes : !v
  %1 = qexec.launch @copy ins(%weight : !v) outs(%a : !v)
  %table_bytes = qexec.buffer 1024 on host in 8 at 0
  %table = qexec.view %table_bytes : !v
  %2 = qexec.launch @copy ins(%table : !v) outs(%a : !v)
  return
}
