// RUN: quipc-opt %s --split-input-file --qexec-pack-buffers | FileCheck %s

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}
qexec.kernel @copy rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %in: !v, %out: !v):
}

// Sizes are rounded up, a command's input and output are apart, and memory is
// used again. A buffer that has a place keeps it.
// CHECK: module attributes {qexec.arena_bytes = 1280 : i64, qexec.peak_live_bytes = 1280 : i64}
// CHECK-LABEL: @chain
// CHECK: qexec.buffer 1000 in 4 at [[#A:]]
// CHECK: qexec.buffer 1 in 4 at
// CHECK: qexec.buffer 1024 in 4 at [[#A]]
// CHECK: qexec.buffer 9000 in 0 at 12
func.func @chain() {
  %a_bytes = qexec.buffer 1000
  %a = qexec.view %a_bytes : !v
  %b_bytes = qexec.buffer 1
  %b = qexec.view %b_bytes : !v
  %c_bytes = qexec.buffer 1024
  %c = qexec.view %c_bytes : !v
  %state_bytes = qexec.buffer 9000 in 0 at 12
  %state = qexec.view %state_bytes : !v
  %0 = qexec.launch @fill outs(%a : !v)
  %1 = qexec.launch @copy ins(%a : !v) outs(%b : !v)
  %2 = qexec.launch @copy ins(%b : !v) outs(%c : !v)
  %3 = qexec.launch @copy ins(%c : !v) outs(%state : !v)
  return
}

// -----

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}
qexec.kernel @copy rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %in: !v, %out: !v):
}

// All programs share one arena. Where it has room, independent commands do not
// share memory, which would order them.
// CHECK: module attributes {qexec.arena_bytes = 768 : i64, qexec.peak_live_bytes = 768 : i64}
// CHECK-LABEL: @large
// CHECK: qexec.buffer 768 in 4 at 0
func.func @large() {
  %a_bytes = qexec.buffer 768
  %a = qexec.view %a_bytes : !v
  %0 = qexec.launch @fill outs(%a : !v)
  return
}

// CHECK-LABEL: @branches
// CHECK-DAG: qexec.buffer 256 in 4 at 0
// CHECK-DAG: qexec.buffer 256 in 4 at 256
// CHECK-DAG: qexec.buffer 256 in 4 at 512
func.func @branches() {
  %shared_bytes = qexec.buffer 256
  %shared = qexec.view %shared_bytes : !v
  %left_bytes = qexec.buffer 256
  %left = qexec.view %left_bytes : !v
  %right_bytes = qexec.buffer 256
  %right = qexec.view %right_bytes : !v
  %0 = qexec.launch @fill outs(%shared : !v)
  %1 = qexec.launch @copy ins(%shared : !v) outs(%left : !v)
  %2 = qexec.launch @copy ins(%shared : !v) outs(%right : !v)
  return
}

// -----

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}
qexec.kernel @copy rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %in: !v, %out: !v):
}

// The arena never grows for that.
// CHECK: module attributes {qexec.arena_bytes = 512 : i64
// CHECK-LABEL: @no_room
// CHECK: qexec.buffer 255 in 4
// CHECK: qexec.buffer 256 in 4 at [[#BRANCH:]]
// CHECK: qexec.buffer 256 in 4 at [[#BRANCH]]
func.func @no_room() {
  %shared_bytes = qexec.buffer 255
  %shared = qexec.view %shared_bytes : !v
  %left_bytes = qexec.buffer 256
  %left = qexec.view %left_bytes : !v
  %right_bytes = qexec.buffer 256
  %right = qexec.view %right_bytes : !v
  %0 = qexec.launch @fill outs(%shared : !v)
  %1 = qexec.launch @copy ins(%shared : !v) outs(%left : !v)
  %2 = qexec.launch @copy ins(%shared : !v) outs(%right : !v)
  return
}

// -----

// CHECK: module attributes {qexec.arena_bytes = 0 : i64, qexec.peak_live_bytes = 0 : i64}
func.func @empty() {
  return
}
