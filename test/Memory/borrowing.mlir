// RUN: quipc-opt %s --split-input-file --qexec-pack-buffers | FileCheck %s
// RUN: quipc-opt %s --split-input-file --verify-diagnostics --qexec-pack-buffers --qexec-order-hazards --qexec-verify-races
// RUN: quipc-opt %s --split-input-file --qexec-pack-buffers=borrow-above=512 | FileCheck %s --check-prefix=SMALL

!bytes = memref<256xi8>
quip.state @first gradient {segment = 0 : si64, offset = 0 : si64} : tensor<64xf32>
quip.state @second gradient {segment = 0 : si64, offset = 256 : si64} : tensor<64xf32>

// The later layer's activation is dead before the first gradient is written. The other never is.
// SMALL: qexec.arena_bytes = 512 : i64, qexec.peak_live_bytes = 512
// CHECK: qexec.arena_bytes = 256 : i64, qexec.borrowed_bytes = 256
// CHECK: qexec.buffer 256 in 4 at 0
// CHECK: qexec.buffer 256 in 0 at 0 borrows
func.func @step() {
  %0 = qexec.buffer 256
  %1 = qexec.buffer 256
  %2 = qexec.buffer 256 in 0 at 0
  %3 = qexec.buffer 256 in 0 at 256
  %early = qexec.view %0 : !bytes
  %late = qexec.view %1 : !bytes
  %first = qexec.view %2 : !bytes
  %second = qexec.view %3 : !bytes
  %4 = qexec.receive 0 phase 0 (%early : !bytes)
  %5 = qexec.receive 0 phase 0 (%late : !bytes)
  %6 = qexec.receive 0 phase 0 (%second : !bytes)
  %7 = qexec.send 1 phase 0 (%late : !bytes)
  %8 = qexec.receive 0 phase 0 (%first : !bytes)
  %9 = qexec.send 1 phase 0 (%early : !bytes)
  return
}

// -----

func.func @step() {
  // expected-error @below {{borrows memory from a state that is already in use}}
  %0 = qexec.buffer 8 in 0 at 0 borrows
  %1 = qexec.buffer 8 in 0 at 0
  %activation = qexec.view %0 : memref<8xi8>
  %gradient = qexec.view %1 : memref<8xi8>
  %2 = qexec.receive 0 phase 0 (%activation : memref<8xi8>)
  // expected-note @below {{this is the other one}}
  %3 = qexec.receive 0 phase 0 (%gradient : memref<8xi8>)
  %4 = qexec.send 1 phase 0 (%activation : memref<8xi8>)
  return
}
