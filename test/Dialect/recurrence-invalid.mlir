// RUN: quipc-opt %s --split-input-file --verify-diagnostics

!rows = tensor<1x8x2x4xbf16>
!scalars = tensor<1x8x2x1xf32>
func.func @valid(%x: !rows, %s: !scalars) {
  %0 = quip.recurrence %x, %x, %x decay %s rate %s : (!rows, !rows, !rows, !scalars, !scalars) -> !rows
  %1:4 = quip.recurrence_backward %0 of %x, %x, %x decay %s
      : (!rows, !rows, !rows, !rows, !scalars) -> (!rows, !rows, !rows, !scalars)
  return
}

// -----

!rows = tensor<8x2x4xf32>
func.func @rank(%x: !rows) {
  // expected-error @+1 {{needs tensors of [batch, length, heads, size]}}
  %0 = quip.recurrence %x, %x, %x decay %x : (!rows, !rows, !rows, !rows) -> !rows
  return
}

// -----

!keys = tensor<1x8x2x4xf32>
!values = tensor<1x8x3x4xf32>
func.func @groups(%k: !keys, %v: !values) {
  // expected-error @+1 {{has queries, keys and values that do not fit}}
  %0 = quip.recurrence %k, %k, %v decay %v : (!keys, !keys, !values, !values) -> !values
  return
}

// -----

!rows = tensor<1x8x2x4xf32>
func.func @rate_by_key(%x: !rows) {
  // expected-error @+1 {{has decays or rates that do not fit its values}}
  %0 = quip.recurrence %x, %x, %x decay %x rate %x : (!rows, !rows, !rows, !rows, !rows) -> !rows
  return
}

// -----

!rows = tensor<1x8x2x513xf32>
func.func @large_head(%x: !rows) {
  // expected-error @+1 {{has heads of more than 512 elements}}
  %0 = quip.recurrence %x, %x, %x decay %x : (!rows, !rows, !rows, !rows) -> !rows
  return
}

// -----

!rows = tensor<1x100000000x1x1xf32>
func.func @long(%x: !rows) {
  // expected-error @+1 {{has too many tokens or heads}}
  %0 = quip.recurrence %x, %x, %x decay %x : (!rows, !rows, !rows, !rows) -> !rows
  return
}

// -----

!rows = tensor<1x8x2x1xf32>
func.func @no_gradient_of_rates(%x: !rows) {
  // expected-error @+1 {{has gradients that do not fit its operands}}
  %0:4 = quip.recurrence_backward %x of %x, %x, %x decay %x rate %x
      : (!rows, !rows, !rows, !rows, !rows, !rows) -> (!rows, !rows, !rows, !rows)
  return
}

// -----

func.func @places(%scores: tensor<2x8x5xf32>, %may_skip: tensor<2x8xi1>) {
  // expected-error @+1 {{a flag for each place}}
  %0 = quip.sum_alignments %scores, %may_skip : tensor<2x8x5xf32>, tensor<2x8xi1>
  return
}
