// RUN: quipc-opt %s --split-input-file --verify-diagnostics

func.func @level(%x: tensor<6xf32>) {
  // expected-error @below {{expected element, row or column}}
  %0 = quip.fusion(%x) rows 2 columns 3 chunk 1 [warp] : (tensor<6xf32>) -> tensor<6xf32> {
  ^bb0(%y: tensor<6xf32>):
    quip.yield %y : tensor<6xf32>
  }
  return
}

// -----

func.func @argument(%x: tensor<6xf32>) {
  // expected-error @below {{body and levels must match the operands and results}}
  %0 = quip.fusion(%x) rows 2 columns 3 chunk 1 [element] : (tensor<6xf32>) -> tensor<6xf16> {
  ^bb0(%y: tensor<6xf16>):
    quip.yield %y : tensor<6xf16>
  }
  return
}

// -----

func.func @result(%x: tensor<6xf32>) {
  // expected-error @below {{body and levels must match the operands and results}}
  %0 = quip.fusion(%x) rows 2 columns 3 chunk 1 [element] : (tensor<6xf32>) -> tensor<6xf16> {
  ^bb0(%y: tensor<6xf32>):
    quip.yield %y : tensor<6xf32>
  }
  return
}

// -----

func.func @levels(%x: tensor<6xf32>) {
  // expected-error @below {{body and levels must match the operands and results}}
  %0 = quip.fusion(%x) rows 2 columns 3 chunk 1 [element, row] : (tensor<6xf32>) -> tensor<6xf32> {
  ^bb0(%y: tensor<6xf32>):
    quip.yield %y : tensor<6xf32>
  }
  return
}

// -----

func.func @ragged_chunk(%x: tensor<6xf32>) {
  // expected-error @below {{chunk must divide the rows}}
  %0 = quip.fusion(%x) rows 3 columns 2 chunk 2 [element] : (tensor<6xf32>) -> tensor<6xf32> {
  ^bb0(%y: tensor<6xf32>):
    quip.yield %y : tensor<6xf32>
  }
  return
}

// -----

func.func @no_chunk(%x: tensor<6xf32>) {
  // expected-error @below {{chunk must divide the rows}}
  %0 = quip.fusion(%x) rows 3 columns 2 chunk 0 [element] : (tensor<6xf32>) -> tensor<6xf32> {
  ^bb0(%y: tensor<6xf32>):
    quip.yield %y : tensor<6xf32>
  }
  return
}

// -----

func.func @element(%x: tensor<6xf32>) {
  // expected-error @below {{result 0 must have 4 elements}}
  %0 = quip.fusion(%x) rows 2 columns 2 chunk 1 [element] : (tensor<6xf32>) -> tensor<6xf32> {
  ^bb0(%y: tensor<6xf32>):
    quip.yield %y : tensor<6xf32>
  }
  return
}

// -----

func.func @row(%x: tensor<6xf32>) {
  // expected-error @below {{result 0 must have 2 elements}}
  %0 = quip.fusion(%x) rows 2 columns 3 chunk 1 [row] : (tensor<6xf32>) -> tensor<6xf32> {
  ^bb0(%y: tensor<6xf32>):
    quip.yield %y : tensor<6xf32>
  }
  return
}

// -----

func.func @column(%x: tensor<6xf32>) {
  // expected-error @below {{result 0 must have 12 elements}}
  %0 = quip.fusion(%x) rows 4 columns 6 chunk 2 [column] : (tensor<6xf32>) -> tensor<6xf32> {
  ^bb0(%y: tensor<6xf32>):
    quip.yield %y : tensor<6xf32>
  }
  return
}
