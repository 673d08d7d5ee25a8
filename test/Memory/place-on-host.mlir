// RUN: quipc-opt %s --quip-place-on-host="idle-bytes=1" | FileCheck %s --check-prefix=IDLE
// RUN: quipc-opt %s --quip-place-on-host="frozen-bytes=300 optimizer-bytes=1" | FileCheck %s
// RUN: quipc-opt %s --quip-place-on-host="idle-bytes=1 frozen-bytes=1 host-bytes=256" | FileCheck %s --check-prefix=FULL

// IDLE: @embedding frozen {on_host}
// IDLE-NOT: on_host
// IDLE: quip.gather {{.*}} {quip.root}

// CHECK: @embedding frozen :
// CHECK: @first frozen {on_host, staged}
// CHECK: @second frozen :
// CHECK: @third frozen {on_host, staged}
// The smaller slab is enough.
// CHECK: @large internal :
// CHECK: @small internal {on_host}
// CHECK: @count optimizer_state {scalars, slot = "step_count"}

// FULL: @embedding frozen :
// FULL: @first frozen {on_host, staged}
// FULL-NOT: on_host
quip.state @embedding frozen : tensor<100x8xf32>
quip.state @first frozen : tensor<8x8xf32>
quip.state @second frozen : tensor<8x8xf32>
quip.state @third frozen : tensor<8x8xf32>
quip.state @large internal : tensor<256xf32>
quip.state @small internal : tensor<128xf32>
quip.state @moment optimizer_state {slab = @large, slot = "first_moment"} : tensor<256xf32>
quip.state @master master {slab = @small} : tensor<128xf32>
quip.state @count optimizer_state {scalars, slot = "step_count"} : tensor<f32>
quip.state @ids input : tensor<4x8xi64>
quip.state @loss loss : tensor<4x8xf32>

func.func @train() attributes {quip.per_micro_batch} {
  %table = quip.read @embedding : tensor<100x8xf32>
  %ids = quip.read @ids : tensor<4x8xi64>
  %x = quip.gather %table[%ids] dim 0 : (tensor<100x8xf32>, tensor<4x8xi64>) -> tensor<4x8xf32>
  %first = quip.read @first : tensor<8x8xf32>
  %second = quip.read @second : tensor<8x8xf32>
  %third = quip.read @third : tensor<8x8xf32>
  %a = quip.matmul %x, %first : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
  %b = quip.matmul %a, %second : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
  %c = quip.matmul %b, %third : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
  quip.write @loss, %c : tensor<4x8xf32>
  return
}
