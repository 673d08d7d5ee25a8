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

// -----

!v = memref<1xi8>
quip.state @gradient gradient {segment = 0 : si64, offset = 0 : si64} : tensor<1024xf32>
qexec.kernel @copy rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %in: !v, %out: !v):
}

// Host buffers have an arena of their own. They do not count towards the device's peak, nor borrow its memory.
// CHECK: module attributes {qexec.arena_bytes = 0 : i64, qexec.borrowed_bytes = 256 : i64,
// CHECK-SAME: qexec.host_arena_bytes = 1024 : i64, qexec.peak_live_bytes = 0 : i64}
// CHECK-LABEL: @host
// CHECK: qexec.buffer 1000 on host in 5 at 0{{$}}
// CHECK: qexec.buffer 256 in 0 at {{[0-9]+}} borrows
// CHECK: qexec.buffer 512 on host in 5 at 0{{$}}
func.func @host() {
  %a_bytes = qexec.buffer 1000 on host
  %a = qexec.view %a_bytes : !v
  %b_bytes = qexec.buffer 256
  %b = qexec.view %b_bytes : !v
  %c_bytes = qexec.buffer 512 on host
  %c = qexec.view %c_bytes : !v
  %gradient_bytes = qexec.buffer 4096 in 0 at 0
  %gradient = qexec.view %gradient_bytes : !v
  %0 = qexec.launch @copy ins(%a : !v) outs(%b : !v)
  %1 = qexec.launch @copy ins(%b : !v) outs(%c : !v)
  %2 = qexec.launch @copy ins(%c : !v) outs(%gradient : !v)
  return
}

// -----

!v = memref<1x1xf32>
!t = tensor<1x1xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}

// The steps of an epilogue may run as one kernel, so none of their buffers share memory.
// CHECK: module attributes {qexec.arena_bytes = 1280 : i64, qexec.peak_live_bytes = 1280 : i64}
func.func @epilogue() {
  %x_bytes = qexec.buffer 4
  %x = qexec.view %x_bytes : !v
  %y_bytes = qexec.buffer 4
  %y = qexec.view %y_bytes : !v
  %space_bytes = qexec.buffer 4
  %space = qexec.view %space_bytes : !v
  %read_bytes = qexec.buffer 4
  %read = qexec.view %read_bytes : !v
  %written_bytes = qexec.buffer 4
  %written = qexec.view %written_bytes : !v
  %first = qexec.call ins(%x, %x : !v, !v) outs(%y : !v) workspace(%space : !v) {
  ^bb0(%a: !t, %b: !t):
    %0 = quip.matmul %a, %b : (!t, !t) -> !t
  } epilogue {
    %0 = qexec.launch @k ins(%y, %read : !v, !v) outs(%written : !v)
  }
  return
}
