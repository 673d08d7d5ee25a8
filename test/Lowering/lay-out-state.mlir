// RUN: quipc-opt %s --quip-lay-out-state | FileCheck %s --implicit-check-not=@unread

// It goes last, so that a function with dropout moves nothing else.
// CHECK: @random random_state {offset = 1280 : si64, segment = 0 : si64}
quip.state @random random_state : tensor<2xi64>

// A slab lies in the segment of its parts.
// CHECK: @a parameter {offset = 0 : si64, segment = 0 : si64
// CHECK: @b parameter {offset = 512 : si64, segment = 0 : si64
// CHECK: @slab internal {offset = 0 : si64, segment = 0 : si64}
// CHECK: @table hyperparameters {offset = 1024 : si64, segment = 0 : si64}
// CHECK: @derived internal {offset = 0 : si64, segment = 1 : si64}
quip.state @a parameter {slab = @slab} : tensor<3xf32>
quip.state @b parameter {slab = @slab, start = 128 : si64} : tensor<3xf32>
quip.state @slab internal : tensor<256xf32>
quip.state @table hyperparameters : tensor<1x8xf64>
quip.state @derived internal : tensor<3xf32>

// CHECK: @tokens input {copies = 4 : si64, offset = 0 : si64, segment = 2 : si64}
// CHECK: @mask input {copies = 4 : si64, offset = 512 : si64, segment = 2 : si64}
quip.state @tokens input {copies = 4 : si64} : tensor<9xi64>
quip.state @mask input {copies = 4 : si64} : tensor<9xi1>

// CHECK: @skipped skipped {offset = 0 : si64, segment = 3 : si64}
// CHECK: @loss loss {offset = 8 : si64, segment = 3 : si64}
quip.state @skipped skipped : tensor<i1>
quip.state @loss loss : tensor<f64>

// The module's own tensors have a segment each, if anything uses them.
// CHECK: @base frozen {offset = 0 : si64, segment = 7 : si64}
// CHECK: @mean buffer {offset = 0 : si64, segment = 8 : si64}
quip.state @base frozen : tensor<3xf32>
quip.state @unread frozen : tensor<3xf32>
quip.state @mean buffer : tensor<3xf32>

func.func @train() {
  %0 = quip.read @base : tensor<3xf32>
  quip.write @mean, %0 : tensor<3xf32>
  return
}
