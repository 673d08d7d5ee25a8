// RUN: quipc-opt %s --split-input-file --verify-diagnostics

func.func @table(%choices: tensor<4x2xi64>) {
  // expected-error @+1 {{must give a start for each group}}
  %0 = quip.sort_rows %choices into 3 : (tensor<4x2xi64>) -> tensor<12xi32>
  return
}

// -----

func.func @ranks(%x: tensor<4x8xf32>, %w: tensor<3x8x8xf32>, %count: tensor<1xi64>) {
  // expected-error @+1 {{all have rank 2, or all rank 3}}
  %0 = quip.grouped_matmul %x, %w by %count : (tensor<4x8xf32>, tensor<3x8x8xf32>, tensor<1xi64>) -> tensor<4x8xf32>
  return
}

// -----

func.func @other_groups(%x: tensor<4x2x8xf32>, %w: tensor<3x8x8xf32>, %table: tensor<19xi32>) {
  // expected-error @+1 {{a choice for each row or a table of them}}
  %0 = quip.grouped_matmul %x, %w by %table : (tensor<4x2x8xf32>, tensor<3x8x8xf32>, tensor<19xi32>) -> tensor<4x2x8xf32>
  return
}

// -----

func.func @depth(%x: tensor<4x8xf32>, %w: tensor<8x6xf32>, %count: tensor<1xi64>) {
  // expected-error @+1 {{has rows, matrices and a result that do not fit}}
  %0 = quip.grouped_matmul %x, %w transposed by %count : (tensor<4x8xf32>, tensor<8x6xf32>, tensor<1xi64>) -> tensor<4x8xf32>
  return
}

// -----

func.func @narrowed(%x: tensor<4x8xf32>, %count: tensor<1xi64>) {
  // expected-error @+1 {{has rows, an addend and a result that do not fit}}
  %0 = quip.grouped_outer %x, %x by %count : (tensor<4x8xf32>, tensor<4x8xf32>, tensor<1xi64>) -> tensor<8x8xbf16>
  return
}

// -----

func.func @vector(%x: tensor<4xf32>, %count: tensor<4xi64>) {
  // expected-error @+1 {{needs a matrix}}
  %0 = quip.live_rows %x, %count : tensor<4xf32>, tensor<4xi64>
  return
}

// -----

func.func @nothing_to_sort(%key: tensor<f32>) {
  // expected-error @+1 {{needs a dimension to sort}}
  %0 = quip.argsort %key : (tensor<f32>) -> tensor<i64>
  return
}
