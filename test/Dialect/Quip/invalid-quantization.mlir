// RUN: quipc-opt %s --split-input-file --verify-diagnostics

func.func @no_such_factor(%x: tensor<2x44xf32>) {
  // expected-error @below {{needs rows whose length is a power of two times 1, 12, 20}}
  %0 = quip.hadamard %x : tensor<2x44xf32>
  return
}

// -----

func.func @shorter_than_its_factor(%x: tensor<6xf32>) {
  // expected-error @below {{needs rows whose length}}
  %0 = quip.hadamard transposed %x : tensor<6xf32>
  return
}

// -----

func.func @unknown(%codes: tensor<16x2xi64>) {
  // expected-error @below {{there is no codec named 'd4'}}
  %0 = quip.decode "d4" [] (%codes) : (tensor<16x2xi64>) -> tensor<16x64xf32>
  return
}

// -----

func.func @not_a_matrix(%codes: tensor<16x2xi64>) {
  // expected-error @below {{must give a matrix}}
  %0 = quip.decode "e8p12" [] (%codes) : (tensor<16x2xi64>) -> tensor<1024xf32>
  return
}

// -----

func.func @part_of_a_tile(%codes: tensor<8x2xi64>) {
  // expected-error @below {{e8p12 needs whole tiles of 16 x 64, not 8 x 64}}
  %0 = quip.decode "e8p12" [] (%codes) : (tensor<8x2xi64>) -> tensor<8x64xf32>
  return
}

// -----

func.func @too_few_codes(%codes: tensor<16x2xi64>) {
  // expected-error @below {{tensor 0 of a 16 x 64 e8p12rvq3b matrix must hold 48 of i64, but is tensor<16x2xi64>}}
  %0 = quip.decode "e8p12rvq3b" [2.04] (%codes) : (tensor<16x2xi64>) -> tensor<16x64xf32>
  return
}

// -----

func.func @no_divisor(%codes: tensor<16x4xi64>) {
  // expected-error @below {{e8p12rvq4b takes 1 tensor(s) and 1 number(s)}}
  %0 = quip.decode "e8p12rvq4b" [] (%codes) : (tensor<16x4xi64>) -> tensor<16x64xf32>
  return
}

// -----

func.func @zero_divisor(%codes: tensor<16x4xi64>) {
  // expected-error @below {{the residual's divisor must be finite and not 0}}
  %0 = quip.decode "e8p12rvq4b" [0.0] (%codes) : (tensor<16x4xi64>) -> tensor<16x64xf32>
  return
}

// -----

func.func @odd_size(%packed: tensor<8x1xui8>, %scales: tensor<1xf32>) {
  // expected-error @below {{the size of a 3 x 5 matrix is not a multiple of 8}}
  %0 = quip.decode "nf4" [64.0] (%packed, %scales) : (tensor<8x1xui8>, tensor<1xf32>) -> tensor<3x5xf32>
  return
}

// -----

func.func @odd_block(%packed: tensor<8x1xui8>, %scales: tensor<2xf32>) {
  // expected-error @below {{nf4's block size must be a positive multiple of 8}}
  %0 = quip.decode "nf4" [12.0] (%packed, %scales) : (tensor<8x1xui8>, tensor<2xf32>) -> tensor<2x8xf32>
  return
}

// -----

func.func @too_few_scales(%packed: tensor<8x1xui8>, %scales: tensor<1xf32>) {
  // expected-error @below {{tensor 1 of a 2 x 8 nf4 matrix must hold 2 of f32}}
  %0 = quip.decode "nf4" [8.0] (%packed, %scales) : (tensor<8x1xui8>, tensor<1xf32>) -> tensor<2x8xf32>
  return
}
