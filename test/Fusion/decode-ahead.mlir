// RUN: sed 's/LARGE/1073741824/' %s | quipc-opt --qexec-fuse-epilogues | FileCheck %s

// Without another function that needs more memory, an early weight would raise the peak.
// RUN: sed 's/LARGE/33554432/' %s | quipc-opt --qexec-fuse-epilogues | FileCheck %s --check-prefix=TIGHT
// TIGHT-NOT: epilogue

!matrix = memref<4096x4096xbf16>
!flat = memref<16777216xbf16>
!codes = memref<524288xi64>
!t = tensor<4096x4096xbf16>
module attributes {quip.target = #quip.target<card = "H100">} {
  qexec.kernel @decode rows 4096 columns 4096 chunk 1 {
  ^bb0(%row: index, %column: index, %band: index, %in: !codes, %out: !flat):
    qexec.decode "e8p12" []
  }
  qexec.kernel @clear rows 1 columns 524288 chunk 1 {
  ^bb0(%row: index, %column: index, %band: index, %out: !codes):
    %0 = arith.constant 0 : i64
    qexec.store element %0, %out : !codes
  }

  func.func @large() {
    %bytes = qexec.buffer LARGE
    %some = qexec.view %bytes : !codes
    %0 = qexec.launch @clear outs(%some : !codes)
    return
  }

  // The third call joins the second in spite of the decode between them, which then moves into the first.
  // CHECK-LABEL: func.func @terms
  // CHECK: } epilogue {
  // CHECK-NEXT: qexec.launch @decode
  // CHECK-NEXT: }
  // CHECK: } epilogue {
  // CHECK-NEXT: qexec.call
  // CHECK-NOT: qexec.launch
  func.func @terms() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %none_bytes = qexec.buffer 0
    %none = qexec.view %none_bytes : memref<0xi8>
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%none : memref<0xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %z_bytes = qexec.buffer 33554432
    %z = qexec.view %z_bytes : !matrix
    %none1 = qexec.view %none_bytes : memref<0xi8>
    %1 = qexec.call ins(%y, %x : !matrix, !matrix) outs(%z : !matrix) workspace(%none1 : memref<0xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %codes_bytes = qexec.buffer 4194304 in 8 at 0
    %codes = qexec.view %codes_bytes : !codes
    %w_bytes = qexec.buffer 33554432
    %w_flat = qexec.view %w_bytes : !flat
    %2 = qexec.launch @decode ins(%codes : !codes) outs(%w_flat : !flat)
    %w = qexec.view %w_bytes : !matrix
    %none2 = qexec.view %none_bytes : memref<0xi8>
    %3 = qexec.call ins(%x, %w, %z : !matrix, !matrix, !matrix) outs(%z : !matrix) workspace(%none2 : memref<0xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    return
  }

  // CHECK-LABEL: func.func @codes_are_written_between
  // CHECK-NOT: epilogue
  func.func @codes_are_written_between() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %none_bytes = qexec.buffer 0
    %none = qexec.view %none_bytes : memref<0xi8>
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%none : memref<0xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %codes_bytes = qexec.buffer 4194304
    %codes = qexec.view %codes_bytes : !codes
    %1 = qexec.launch @clear outs(%codes : !codes)
    %w_bytes = qexec.buffer 33554432
    %w = qexec.view %w_bytes : !flat
    %2 = qexec.launch @decode ins(%codes : !codes) outs(%w : !flat)
    return
  }
}
