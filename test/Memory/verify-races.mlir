// RUN: quipc-opt %s --split-input-file --verify-diagnostics --qexec-verify-races

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}
qexec.kernel @copy rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %in: !v, %out: !v):
}

func.func @ordered_through_another() {
  %a_bytes = qexec.buffer 8 in 4 at 0
  %a = qexec.view %a_bytes : !v
  %b_bytes = qexec.buffer 8 in 4 at 8
  %b = qexec.view %b_bytes : !v
  %c_bytes = qexec.buffer 8 in 4 at 16
  %c = qexec.view %c_bytes : !v
  %reused_bytes = qexec.buffer 8 in 4 at 4
  %reused = qexec.view %reused_bytes : !v
  %0 = qexec.launch @fill outs(%a : !v)
  %1 = qexec.launch @copy ins(%a : !v) outs(%b : !v) after(%0)
  %2 = qexec.launch @copy ins(%a : !v) outs(%c : !v) after(%0)
  %3 = qexec.launch @fill outs(%reused : !v) after(%1, %2)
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

func.func @read_after_write() {
  %a_bytes = qexec.buffer 8 in 4 at 0
  %a = qexec.view %a_bytes : !v
  %b_bytes = qexec.buffer 8 in 4 at 8
  %b = qexec.view %b_bytes : !v
  // expected-note @below {{this is the other one}}
  %0 = qexec.launch @fill outs(%a : !v)
  // expected-error @below {{races with an earlier command}}
  %1 = qexec.launch @copy ins(%a : !v) outs(%b : !v)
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

func.func @write_after_one_of_two_reads() {
  %state_bytes = qexec.buffer 8 in 0 at 0
  %state = qexec.view %state_bytes : !v
  %b_bytes = qexec.buffer 8 in 4 at 0
  %b = qexec.view %b_bytes : !v
  %c_bytes = qexec.buffer 8 in 4 at 8
  %c = qexec.view %c_bytes : !v
  // expected-note @below {{this is the other one}}
  %0 = qexec.launch @copy ins(%state : !v) outs(%b : !v)
  %1 = qexec.launch @copy ins(%state : !v) outs(%c : !v)
  // expected-error @below {{races with an earlier command}}
  %2 = qexec.launch @fill outs(%state : !v) after(%1)
  return
}

// -----

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}

func.func @writes_that_share_one_byte() {
  %high_bytes = qexec.buffer 8 in 4 at 7
  %high = qexec.view %high_bytes : !v
  %low_bytes = qexec.buffer 8 in 4 at 0
  %low = qexec.view %low_bytes : !v
  // expected-note @below {{this is the other one}}
  %0 = qexec.launch @fill outs(%high : !v)
  // expected-error @below {{races with an earlier command}}
  %1 = qexec.launch @fill outs(%low : !v)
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

// Every command is ordered, but the second destroys what the third reads.
func.func @overwritten() {
  // expected-note @below {{this is the other one}}
  %a_bytes = qexec.buffer 8 in 4 at 0
  %a = qexec.view %a_bytes : !v
  // expected-error @below {{shares memory with a buffer that is still in use}}
  %b_bytes = qexec.buffer 8 in 4 at 4
  %b = qexec.view %b_bytes : !v
  %state_bytes = qexec.buffer 8 in 0 at 0
  %state = qexec.view %state_bytes : !v
  %0 = qexec.launch @fill outs(%a : !v)
  %1 = qexec.launch @fill outs(%b : !v) after(%0)
  %2 = qexec.launch @copy ins(%a : !v) outs(%state : !v) after(%1)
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

!v = memref<1xi8>
qexec.kernel @fill rows 1 columns 1 chunk 1 {
^body(%row: index, %column: index, %band: index, %out: !v):
}

func.func @foreign_token(%token: !qexec.token) {
  %a_bytes = qexec.buffer 8 in 4 at 0
  %a = qexec.view %a_bytes : !v
  // expected-error @below {{waits for something that is no command}}
  %0 = qexec.launch @fill outs(%a : !v) after(%token)
  return
}
