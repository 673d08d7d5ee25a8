// RUN: quipc-opt %s --split-input-file --verify-diagnostics

func.func @f(%a0: tensor<8x16xf8E4M3FN>, %a1: tensor<16x32xf8E4M3FN>, %a2: tensor<1xf32>, %a3: tensor<1xf32>) {
  // expected-error@+1 {{matrices, an addend and a result that do not fit}}
  %r = quip.scaled_matmul %a0, %a1 times %a2, %a3 : (tensor<8x16xf8E4M3FN>, tensor<16x32xf8E4M3FN>, tensor<1xf32>, tensor<1xf32>) -> tensor<8x16xbf16>
  return
}

// -----

func.func @f(%a0: tensor<8x24xf8E4M3FN>, %a1: tensor<16x24xf8E4M3FN>, %a2: tensor<1xf32>, %a3: tensor<1xf32>) {
  // expected-error@+1 {{needs a depth and columns in multiples of 16}}
  %r = quip.scaled_matmul %a0, %a1 times %a2, %a3 : (tensor<8x24xf8E4M3FN>, tensor<16x24xf8E4M3FN>, tensor<1xf32>, tensor<1xf32>) -> tensor<8x16xbf16>
  return
}

// -----

func.func @f(%a0: tensor<8x16xf8E4M3FN>, %a1: tensor<16x16xf8E4M3FN>, %a2: tensor<8xf32>, %a3: tensor<1xf32>) {
  // expected-error@+1 {{for each row of the lhs if the result is bf16}}
  %r = quip.scaled_matmul %a0, %a1 times %a2, %a3 : (tensor<8x16xf8E4M3FN>, tensor<16x16xf8E4M3FN>, tensor<8xf32>, tensor<1xf32>) -> tensor<8x16xf32>
  return
}

// -----

func.func @f(%a0: tensor<4x2x16xf8E4M3FN>, %a1: tensor<2x16x16xf8E4M3FN>, %a2: tensor<19xi32>, %a3: tensor<4xf32>, %a4: tensor<1xf32>) {
  // expected-error@+1 {{rows, matrices, scales and a result that do not fit}}
  %r = quip.scaled_grouped_matmul %a0, %a1 by %a2 times %a3, %a4 : (tensor<4x2x16xf8E4M3FN>, tensor<2x16x16xf8E4M3FN>, tensor<19xi32>, tensor<4xf32>, tensor<1xf32>) -> tensor<4x2x16xbf16>
  return
}

// -----

func.func @f(%a0: tensor<16x128xf8E4M3FN>, %a1: tensor<16x128xf8E4M3FN>, %a2: tensor<19xi32>, %a3: tensor<1xf32>) {
  // expected-error@+1 {{rows, a scale, an addend and a result that do not fit}}
  %r = quip.scaled_grouped_outer %a0, %a1 by %a2 times %a3 : (tensor<16x128xf8E4M3FN>, tensor<16x128xf8E4M3FN>, tensor<19xi32>, tensor<1xf32>) -> tensor<2x16x16xf32>
  return
}

// -----

func.func @f(%a0: tensor<8x16xf8E4M3FN>) {
  // expected-error@+1 {{an input, factors and a result that do not fit}}
  %r = quip.transpose_fp8 %a0 : (tensor<8x16xf8E4M3FN>) -> tensor<16x8xf8E4M3FN>
  return
}

// -----

func.func @f(%a0: tensor<4x1x16xf8E4M3FN>, %a1: tensor<19xi32>, %a2: tensor<4xf32>) {
  // expected-error@+1 {{has rows, factors and a result that do not fit}}
  %r = quip.transpose_routed %a0 by %a1 into 2 times %a2 : (tensor<4x1x16xf8E4M3FN>, tensor<19xi32>, tensor<4xf32>) -> tensor<16x256xf8E4M3FN>
  return
}

// -----

func.func @f(%a0: tensor<1xf32>, %a1: tensor<16xi64>) {
  // expected-error@+1 {{needs one scale, and matrices in multiples of 16}}
  %r = quip.decode_fp8 "e8p12" [] (%a1) over %a0 : (tensor<1xf32>, tensor<16xi64>) -> tensor<8x64xf8E4M3FN>
  return
}

// -----

func.func @f(%a0: tensor<1xf32>, %a1: tensor<32xi64>) {
  // expected-error@+1 {{cannot decode: there is no codec named 'other'}}
  %r = quip.decode_fp8 "other" [] (%a1) over %a0 : (tensor<1xf32>, tensor<32xi64>) -> tensor<16x64xf8E4M3FN>
  return
}
