// What an earlier pass should have removed is refused.
// RUN: quipc-opt %s --split-input-file --verify-diagnostics --convert-quip-to-qexec

// expected-error @below {{should have been laid out}}
quip.state @x internal : tensor<4xf32>

// -----

quip.state @x internal {segment = 1 : si64, offset = 0 : si64} : tensor<4xf32>
func.func @unfused() {
  %x = quip.read @x : tensor<4xf32>
  // expected-error @below {{should have been fused}}
  %0 = quip.neg %x : tensor<4xf32>
  quip.write @x, %0 : tensor<4xf32>
  return
}

// -----

quip.state @x internal {segment = 1 : si64, offset = 0 : si64} : tensor<4xf32>
func.func @composite() {
  %x = quip.read @x : tensor<4xf32>
  %0 = quip.fusion(%x) rows 1 columns 4 chunk 1 [element] : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%y: tensor<4xf32>):
    // expected-error @below {{should have been decomposed before it reached a kernel}}
    %1 = quip.softmax %y : tensor<4xf32>
    quip.yield %1 : tensor<4xf32>
  }
  quip.write @x, %0 : tensor<4xf32>
  return
}

// -----

quip.state @x internal {segment = 1 : si64, offset = 0 : si64} : tensor<2x4xf32>
func.func @no_unit_stride() {
  %x = quip.read @x : tensor<2x4xf32>
  %0 = quip.slice %x dim 1 from 0 step 2 : tensor<2x4xf32> -> tensor<2x2xf32>
  // expected-error @below {{cannot take operand 0 as strides}}
  %1 = quip.matmul %0, %x : (tensor<2x2xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----

!t = tensor<4x4xf32>
quip.state @x internal {segment = 1 : si64, offset = 0 : si64} : !t
func.func @old_value_needed_later() {
  %x = quip.read @x : !t
  %old = quip.read @x : !t
  // expected-error @below {{cannot work in place, as its state is in use}}
  %0 = quip.all_reduce sum %x : !t
  %1 = quip.matmul %old, %old : (!t, !t) -> !t
  quip.write @x, %0 : !t
  return
}

// -----

// expected-error @below {{the provider 'absent' is not known}}
module attributes {quip.target = #quip.target<card = "H100", providers = ["absent"]>} {}
