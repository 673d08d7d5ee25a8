// RUN: quipc-opt %s --qexec-fuse-epilogues | FileCheck %s --implicit-check-not="} epilogue"

// The CPU back end runs the card's plan.
// RUN: sed 's/"H100">/"H100", backend = cpu>/' %s | quipc-opt --qexec-fuse-epilogues \
// RUN:   | FileCheck %s --implicit-check-not="} epilogue"

// Other cards have no provider that joins anything, and a deterministic step has no timed kernels.
// DEFINE: %{unchanged} = > %t.in && quipc-opt %t.in -o %t.before && quipc-opt %t.in --qexec-fuse-epilogues | diff - %t.before
// RUN: sed 's/"H100">/"A100">/' %s %{unchanged}
// RUN: sed 's/"H100">/"B200">/' %s %{unchanged}
// RUN: sed 's/"H100">/"H100", deterministic = true>/' %s %{unchanged}

// RUN: sed 's/"H100">/"H100", providers = ["absent"]>/' %s | not quipc-opt --qexec-fuse-epilogues 2>&1 \
// RUN:   | FileCheck %s --check-prefix=UNKNOWN
// UNKNOWN: error: the provider 'absent' is not known

!matrix = memref<4096x4096xbf16>
!flat = memref<16777216xbf16>
!t = tensor<4096x4096xbf16>
module attributes {quip.target = #quip.target<card = "H100">} {
  qexec.kernel @copy rows 1 columns 16777216 chunk 1 {
  ^bb0(%row: index, %column: index, %band: index, %in: !flat, %out: !flat):
    %0 = qexec.load %in[affine_map<(i) -> (i)>(%column)] : !flat
    qexec.store element %0, %out : !flat
  }
  qexec.kernel @reverse rows 1 columns 16777216 chunk 1 {
  ^bb0(%row: index, %column: index, %band: index, %in: !flat, %out: !flat):
    %0 = qexec.load %in[affine_map<(i) -> (16777215 - i)>(%column)] : !flat
    qexec.store element %0, %out : !flat
  }

  // The second GEMM and the first launch join. All calls use the largest workspace, each with its own size.
  // CHECK-LABEL: func.func @chain
  // CHECK-NOT: qexec.buffer 4096
  // CHECK: %[[SHARED:.*]] = qexec.buffer 8192
  // CHECK-DAG: %[[SMALL:.*]] = qexec.view %[[SHARED]] : memref<4096xi8>
  // CHECK-DAG: %[[LARGE:.*]] = qexec.view %[[SHARED]] : memref<8192xi8>
  // CHECK: qexec.call {{.*}} workspace(%[[SMALL]] :
  // CHECK: } epilogue {
  // CHECK-NEXT: qexec.call {{.*}} workspace(%[[LARGE]] :
  // CHECK: qexec.launch @copy
  // CHECK-NEXT: }
  // CHECK-NEXT: qexec.launch @copy
  func.func @chain() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %y_flat = qexec.view %y_bytes : !flat
    %small_bytes = qexec.buffer 4096
    %small = qexec.view %small_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%small : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %large_bytes = qexec.buffer 8192
    %large = qexec.view %large_bytes : memref<8192xi8>
    %1 = qexec.call ins(%x, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%large : memref<8192xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    %z_bytes = qexec.buffer 33554432
    %z = qexec.view %z_bytes : !flat
    %2 = qexec.launch @copy ins(%y_flat : !flat) outs(%z : !flat)
    %3 = qexec.launch @copy ins(%y_flat : !flat) outs(%z : !flat)
    return
  }

  // A launch may overwrite the result, tile by tile.
  // CHECK-LABEL: func.func @in_place
  // CHECK: } epilogue {
  // CHECK-NEXT: qexec.launch @copy
  func.func @in_place() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %y_flat = qexec.view %y_bytes : !flat
    %space_bytes = qexec.buffer 4096
    %space = qexec.view %space_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %1 = qexec.launch @copy ins(%y_flat : !flat) outs(%y_flat : !flat)
    return
  }

  // The kernel takes six terms.
  // CHECK-LABEL: func.func @seven_terms
  // CHECK: } epilogue {
  // CHECK-COUNT-5: quip.matmul
  // CHECK-NEXT: }
  // CHECK-NEXT: }
  // CHECK: quip.matmul
  func.func @seven_terms() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %space0_bytes = qexec.buffer 4096
    %space0 = qexec.view %space0_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%space0 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %space1_bytes = qexec.buffer 4096
    %space1 = qexec.view %space1_bytes : memref<4096xi8>
    %1 = qexec.call ins(%x, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%space1 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    %space2_bytes = qexec.buffer 4096
    %space2 = qexec.view %space2_bytes : memref<4096xi8>
    %2 = qexec.call ins(%x, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%space2 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    %space3_bytes = qexec.buffer 4096
    %space3 = qexec.view %space3_bytes : memref<4096xi8>
    %3 = qexec.call ins(%x, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%space3 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    %space4_bytes = qexec.buffer 4096
    %space4 = qexec.view %space4_bytes : memref<4096xi8>
    %4 = qexec.call ins(%x, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%space4 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    %space5_bytes = qexec.buffer 4096
    %space5 = qexec.view %space5_bytes : memref<4096xi8>
    %5 = qexec.call ins(%x, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%space5 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    %space6_bytes = qexec.buffer 4096
    %space6 = qexec.view %space6_bytes : memref<4096xi8>
    %6 = qexec.call ins(%x, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%space6 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    return
  }

  // Other tiles still need the factor, which shares bytes with what the launch writes.
  // CHECK-LABEL: func.func @overwrites_a_factor
  // CHECK: qexec.launch
  func.func @overwrites_a_factor() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %y_flat = qexec.view %y_bytes : !flat
    %z_bytes = qexec.buffer 33554432 in 7 at 256
    %z = qexec.view %z_bytes : !flat
    %space_bytes = qexec.buffer 4096
    %space = qexec.view %space_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %1 = qexec.launch @copy ins(%y_flat : !flat) outs(%z : !flat)
    return
  }

  // CHECK-LABEL: func.func @result_as_a_factor
  // CHECK-COUNT-2: quip.matmul
  func.func @result_as_a_factor() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %space0_bytes = qexec.buffer 4096
    %space0 = qexec.view %space0_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%space0 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %space_bytes = qexec.buffer 4096
    %space = qexec.view %space_bytes : memref<4096xi8>
    %1 = qexec.call ins(%y, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    return
  }

  // CHECK-LABEL: func.func @other_result
  // CHECK-COUNT-2: quip.matmul
  func.func @other_result() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %z_bytes = qexec.buffer 33554432
    %z = qexec.view %z_bytes : !matrix
    %space0_bytes = qexec.buffer 4096
    %space0 = qexec.view %space0_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%space0 : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %space_bytes = qexec.buffer 4096
    %space = qexec.view %space_bytes : memref<4096xi8>
    %1 = qexec.call ins(%x, %x, %y : !matrix, !matrix, !matrix) outs(%z : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    return
  }

  // CHECK-LABEL: func.func @reads_other_tiles
  // CHECK: qexec.launch
  func.func @reads_other_tiles() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %y_flat = qexec.view %y_bytes : !flat
    %z_bytes = qexec.buffer 33554432
    %z = qexec.view %z_bytes : !flat
    %space_bytes = qexec.buffer 4096
    %space = qexec.view %space_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %1 = qexec.launch @reverse ins(%y_flat : !flat) outs(%z : !flat)
    return
  }

  // Only the next command counts.
  // CHECK-LABEL: func.func @not_next
  // CHECK-COUNT-2: qexec.launch
  func.func @not_next() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432
    %y = qexec.view %y_bytes : !matrix
    %y_flat = qexec.view %y_bytes : !flat
    %z_bytes = qexec.buffer 33554432
    %z = qexec.view %z_bytes : !flat
    %space_bytes = qexec.buffer 4096
    %space = qexec.view %space_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %1 = qexec.launch @copy ins(%z : !flat) outs(%z : !flat)
    %2 = qexec.launch @copy ins(%y_flat : !flat) outs(%z : !flat)
    return
  }

  // The runtime cannot time a kernel that writes to a state.
  // CHECK-LABEL: func.func @result_in_a_state
  // CHECK: qexec.launch
  func.func @result_in_a_state() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %y_bytes = qexec.buffer 33554432 in 0 at 0
    %y = qexec.view %y_bytes : !matrix
    %y_flat = qexec.view %y_bytes : !flat
    %z_bytes = qexec.buffer 33554432
    %z = qexec.view %z_bytes : !flat
    %space_bytes = qexec.buffer 4096
    %space = qexec.view %space_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %x : !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    %1 = qexec.launch @copy ins(%y_flat : !flat) outs(%z : !flat)
    return
  }
}
