// RUN: quipc-opt %s --qexec-select-kernels | FileCheck %s --check-prefixes=CHECK,H100 \
// RUN:   --implicit-check-not=qexec.choice --implicit-check-not=qexec.external_kernel --implicit-check-not="} epilogue"

// These have only the libraries.
// DEFINE: %{plain} = quipc-opt --qexec-select-kernels | FileCheck %s --check-prefixes=CHECK,PLAIN \
// DEFINE:   --implicit-check-not=qexec.choice --implicit-check-not=qexec.external_kernel --implicit-check-not="} epilogue"
// RUN: sed 's/"H100">/"A100">/' %s | %{plain}
// RUN: sed 's/"H100">/"H100", backend = cpu>/' %s | %{plain}

// Nothing is timed in a deterministic step, and attention's sums have a fixed order.
// RUN: sed 's/"H100">/"H100", deterministic = true>/; /^  func.*misaligned_attention/,/^  }/d' %s \
// RUN:   | quipc-opt --qexec-select-kernels | FileCheck %s --check-prefix=FIXED --implicit-check-not=@quipc_products
// FIXED: qexec.launch @quipc_attention_queries
// FIXED-NEXT: qexec.launch @quipc_attention_keys
// FIXED: qexec.launch @quipc_portable_attention_queries

// A provider that the target names goes first. Nothing is needed behind one that runs on every card.
// RUN: sed 's/"H100">/"H100", providers = ["dnn"]>/' %s | quipc-opt --qexec-select-kernels \
// RUN:   | FileCheck %s --check-prefix=PREFERRED --implicit-check-not=quipc_attention
// PREFERRED: qexec.call "dnn"

// RUN: sed 's/"H100">/"H100", providers = ["absent"]>/' %s | not quipc-opt --qexec-select-kernels 2>&1 \
// RUN:   | FileCheck %s --check-prefix=UNKNOWN
// UNKNOWN: error: the provider 'absent' is not known

!matrix = memref<4096x4096xbf16>
!flat = memref<16777216xbf16>
!t = tensor<4096x4096xbf16>
!bias = memref<4096x4096xbf16, strided<[0, 1], offset: 8>>
!heads = memref<1x128x2x64xbf16>
!h = tensor<1x128x2x64xbf16>
module attributes {quip.target = #quip.target<card = "H100">} {
  qexec.kernel @copy rows 1 columns 16777216 chunk 1 {
  ^bb0(%row: index, %column: index, %band: index, %in: !flat, %out: !flat):
    %0 = qexec.load %in[affine_map<(i) -> (i)>(%column)] : !flat
    qexec.store element %0, %out : !flat
  }

  // The library comes first, as it runs where nothing can be timed. The call's edges move to the choice.
  // CHECK-LABEL: func.func @gemm
  // H100: %[[BEFORE:.*]] = qexec.launch @copy
  // H100-NEXT: %[[CHOICE:.*]] = qexec.choice timed after(%[[BEFORE]]) {
  // CHECK: qexec.call "blas" ins(%[[X:[0-9]+]], %[[W:[0-9]+]], %[[BIAS:[0-9]+]] : {{.*}}) outs(%[[Y:[0-9]+]] :
  // H100: }, {
  // H100-NEXT: qexec.launch @quipc_products ins(%[[X]], %[[W]], %[[BIAS]] : {{.*}}) outs(%[[Y]] :
  // H100-SAME: #qexec.tensor_map<data = <at = [[#]], operand = 3, offset = 0>, element_bytes = 2, swizzle_bytes = 128,
  // H100-SAME: extents = [4096, 4096], strides = [8192], box = [64, [[#]]]>,
  // H100-SAME: #qexec.pointer<at = [[#]], operand = 2, offset = 0>,
  // H100-SAME: #qexec.tensor_map<data = <at = 0, operand = 0, offset = 0>, {{[^>]*}} strides = [8192], box = [64, 128]>,
  // H100-SAME: #qexec.tensor_map<data = <at = 768, operand = 1, offset = 0>, {{[^>]*}} strides = [8192], box = [64, 64]>],
  // H100-SAME: passed = []>, work = #qexec.work<op = "quip.matmul", kind = "matmul", name = "[4096, 4096] x [4096, 4096]",
  // H100-SAME: bytes = 100671504, flops = 137438953472, element = bf16, nanoseconds = [[#]]>}
  // H100-NEXT: }
  // H100-NEXT: qexec.launch @copy {{.*}} after(%[[CHOICE]])
  func.func @gemm() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %w_bytes = qexec.buffer 33554432 in 8 at 0
    %w = qexec.view %w_bytes : !matrix
    %bias_bytes = qexec.buffer 8208 in 9 at 0
    %bias = qexec.view %bias_bytes : !bias
    %y_bytes = qexec.buffer 33554432 in 4 at 4096
    %y = qexec.view %y_bytes : !matrix
    %y_flat = qexec.view %y_bytes : !flat
    %space_bytes = qexec.buffer 4096 in 4 at 0
    %space = qexec.view %space_bytes : memref<4096xi8>
    %0 = qexec.launch @copy ins(%y_flat : !flat) outs(%y_flat : !flat)
    %1 = qexec.call ins(%x, %w, %bias : !matrix, !matrix, !bias) outs(%y : !matrix)
        workspace(%space : memref<4096xi8>) after(%0) {
    ^bb0(%a: !t, %b: !t, %c: !t):
      %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
    }
    %2 = qexec.launch @copy ins(%y_flat : !flat) outs(%y_flat : !flat) after(%1)
    return
  }

  // Each alternative runs all the steps: apart, with the GEMMs in one kernel, or with the launch in it too.
  // CHECK-LABEL: func.func @epilogue
  // H100: qexec.choice timed {
  // PLAIN: qexec.choice {
  // CHECK-COUNT-2: qexec.call "blas"
  // CHECK: qexec.launch @copy
  // H100-NEXT: }, {
  // H100-NEXT: qexec.launch @quipc_products {{.*}} flops = 274877906944,
  // H100-NEXT: qexec.launch @copy
  // H100-NEXT: }, {
  // H100-NEXT: qexec.launch @joined_copy {{.*}} passed = [4, 6]>, {{.*}} + copy", {{.*}}
  // CHECK-NEXT: }
  // CHECK-NEXT: return
  func.func @epilogue() {
    %x_bytes = qexec.buffer 33554432 in 7 at 0
    %x = qexec.view %x_bytes : !matrix
    %w_bytes = qexec.buffer 33554432 in 8 at 0
    %w = qexec.view %w_bytes : !matrix
    %y_bytes = qexec.buffer 33554432 in 4 at 4096
    %y = qexec.view %y_bytes : !matrix
    %y_flat = qexec.view %y_bytes : !flat
    %z_bytes = qexec.buffer 33554432 in 0 at 0
    %z = qexec.view %z_bytes : !flat
    %space_bytes = qexec.buffer 4096 in 4 at 0
    %space = qexec.view %space_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %w : !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    } epilogue {
      %second = qexec.call ins(%w, %x, %y : !matrix, !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
      ^bb0(%a: !t, %b: !t, %c: !t):
        %d = quip.matmul %a, %b plus %c : (!t, !t, !t) -> !t
      }
      %third = qexec.launch @copy ins(%y_flat : !flat) outs(%z : !flat)
    }
    return
  }

  // TMA needs addresses that are multiples of 16.
  // CHECK-LABEL: func.func @misaligned_gemm
  // CHECK: qexec.call "blas"
  func.func @misaligned_gemm() {
    %x_bytes = qexec.buffer 33554432 in 7 at 8
    %x = qexec.view %x_bytes : !matrix
    %w_bytes = qexec.buffer 33554432 in 8 at 0
    %w = qexec.view %w_bytes : !matrix
    %y_bytes = qexec.buffer 33554432 in 4 at 4096
    %y = qexec.view %y_bytes : !matrix
    %space_bytes = qexec.buffer 4096 in 4 at 0
    %space = qexec.view %space_bytes : memref<4096xi8>
    %0 = qexec.call ins(%x, %w : !matrix, !matrix) outs(%y : !matrix) workspace(%space : memref<4096xi8>) {
    ^bb0(%a: !t, %b: !t):
      %c = quip.matmul %a, %b : (!t, !t) -> !t
    }
    return
  }

  // The card's own kernels are preferred without timing, and the library serves other cards.
  // CHECK-LABEL: func.func @attention
  // H100: qexec.choice {
  // H100-NEXT: qexec.launch @quipc_attention_prepare {{.*}} passed = []>}
  // H100-NEXT: qexec.launch @quipc_attention_backward
  // H100-SAME: operand = 9, offset = 0>, #qexec.pointer<at = [[#]], operand = 9, offset = 256>
  // H100-SAME: operand = 0, offset = 0>, {{[^>]*}} extents = [64, 128, 2, 1], strides = [256, 128, 16], box = [64, 64, 1, 1]>
  // H100-SAME: work = #qexec.work<op = "quip.fused_attention_backward", kind = "attention", name = "backward
  // H100-NEXT: qexec.launch @quipc_attention_finish {{.*}} passed = []>}
  // H100-NEXT: }, {
  // CHECK: qexec.call "dnn"
  func.func @attention() {
    %bytes = qexec.buffer 32768 in 7 at 0
    %q = qexec.view %bytes : !heads
    %stats = qexec.view %bytes : memref<1x2x128xf32>
    %dq_bytes = qexec.buffer 32768 in 4 at 0
    %dq = qexec.view %dq_bytes : !heads
    %dk_bytes = qexec.buffer 32768 in 4 at 32768
    %dk = qexec.view %dk_bytes : !heads
    %dv_bytes = qexec.buffer 32768 in 4 at 65536
    %dv = qexec.view %dv_bytes : !heads
    %space_bytes = qexec.buffer 131072 in 4 at 98304
    %space = qexec.view %space_bytes : memref<131072xi8>
    %0 = qexec.call ins(%q, %q, %q, %q, %stats, %q : !heads, !heads, !heads, !heads, memref<1x2x128xf32>, !heads)
        outs(%dq, %dk, %dv : !heads, !heads, !heads) workspace(%space : memref<131072xi8>) {
    ^bb0(%a: !h, %b: !h, %c: !h, %d: !h, %e: tensor<1x2x128xf32>, %f: !h):
      %g:3 = quip.fused_attention_backward %a, %b, %c, %d, %e, %f {scale = 0.125, dropout = 0.0}
          : (!h, !h, !h, !h, tensor<1x2x128xf32>, !h) -> (!h, !h, !h)
    }
    return
  }

  // CHECK-LABEL: func.func @misaligned_attention
  // CHECK: qexec.call "dnn"
  func.func @misaligned_attention() {
    %bytes = qexec.buffer 32768 in 7 at 8
    %q = qexec.view %bytes : !heads
    %stats = qexec.view %bytes : memref<1x2x128xf32>
    %dq_bytes = qexec.buffer 32768 in 4 at 0
    %dq = qexec.view %dq_bytes : !heads
    %dk_bytes = qexec.buffer 32768 in 4 at 32768
    %dk = qexec.view %dk_bytes : !heads
    %dv_bytes = qexec.buffer 32768 in 4 at 65536
    %dv = qexec.view %dv_bytes : !heads
    %space_bytes = qexec.buffer 131072 in 4 at 98304
    %space = qexec.view %space_bytes : memref<131072xi8>
    %0 = qexec.call ins(%q, %q, %q, %q, %stats, %q : !heads, !heads, !heads, !heads, memref<1x2x128xf32>, !heads)
        outs(%dq, %dk, %dv : !heads, !heads, !heads) workspace(%space : memref<131072xi8>) {
    ^bb0(%a: !h, %b: !h, %c: !h, %d: !h, %e: tensor<1x2x128xf32>, %f: !h):
      %g:3 = quip.fused_attention_backward %a, %b, %c, %d, %e, %f {scale = 0.125, dropout = 0.0}
          : (!h, !h, !h, !h, tensor<1x2x128xf32>, !h) -> (!h, !h, !h)
    }
    return
  }

  // Equal kernels are declared once. An epilogue rounds as its launch does, so its kernel does not contract.
  // H100: qexec.external_kernel @quipc_products "quipc_products" blocks 512 threads [[#]] {awaits_producers, contracts, {{.*}} specific}
  // H100: qexec.external_kernel @joined_copy "joined_copy" {{.*}} {awaits_producers, resident_cluster = 2 {{.*}} void tile_copy(
  // H100-COUNT-3: qexec.external_kernel @quipc_attention_
}
