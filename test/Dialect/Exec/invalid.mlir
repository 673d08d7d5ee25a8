// RUN: quipc-opt %s --split-input-file --verify-diagnostics

func.func @negative_size() {
  // expected-error @below {{needs a size, and a place or none}}
  %b = qexec.buffer -1
  return
}

// -----

func.func @negative_offset() {
  // expected-error @below {{needs a size, and a place or none}}
  %b = qexec.buffer 4 in 0 at -4
  return
}

// -----

func.func @half_a_place() {
  // expected-error @below {{needs a size, and a place or none}}
  %b = "qexec.buffer"() {bytes = 4 : si64, offset = 0 : si64} : () -> !qexec.buffer
  return
}

// -----

func.func @unknown_buffer(%b: !qexec.buffer) {
  // expected-error @below {{must be a strided view of a qexec.buffer}}
  %v = qexec.view %b : memref<4xf32>
  return
}

// -----

func.func @not_strided() {
  %b = qexec.buffer 16
  // expected-error @below {{must be a strided view of a qexec.buffer}}
  %v = qexec.view %b : memref<4xf32, affine_map<(i) -> (i mod 2)>>
  return
}

// -----

func.func @too_long() {
  %b = qexec.buffer 16
  // expected-error @below {{reaches outside its buffer}}
  %v = qexec.view %b : memref<17xi1>
  return
}

// -----

func.func @too_far() {
  %b = qexec.buffer 16
  // expected-error @below {{reaches outside its buffer}}
  %v = qexec.view %b : memref<2xf32, strided<[3], offset: 1>>
  return
}

// -----

func.func @unknown_kernel() {
  %b = qexec.buffer 16
  %v = qexec.view %b : memref<4xf32>
  // expected-error @below {{@k is not a kernel}}
  %t = qexec.launch @k outs(%v : memref<4xf32>)
  return
}

// -----

qexec.kernel @k rows 1 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: memref<2xf32>):
}
func.func @operands() {
  %b = qexec.buffer 16
  %v = qexec.view %b : memref<4xf32>
  // expected-error @below {{operands do not match the kernel's}}
  %t = qexec.launch @k outs(%v : memref<4xf32>)
  return
}

// -----

func.func @no_batch(%l: memref<2x2xf32>, %r: memref<2x2xf32>, %o: memref<2x2xf32>, %w: memref<8xi8>) {
  // expected-error @below {{needs batches of matrices that multiply}}
  %t = qexec.matmul(%l : memref<2x2xf32>, %r : memref<2x2xf32>) outs(%o : memref<2x2xf32>) workspace(%w : memref<8xi8>)
  return
}

// -----

func.func @batches(%l: memref<2x2x2xf32>, %r: memref<1x2x2xf32>, %o: memref<2x2x2xf32>, %w: memref<8xi8>) {
  // expected-error @below {{needs batches of matrices that multiply}}
  %t = qexec.matmul(%l : memref<2x2x2xf32>, %r : memref<1x2x2xf32>) outs(%o : memref<2x2x2xf32>) workspace(%w : memref<8xi8>)
  return
}

// -----

func.func @inner_size(%l: memref<1x2x3xf32>, %r: memref<1x2x3xf32>, %o: memref<1x2x3xf32>, %w: memref<8xi8>) {
  // expected-error @below {{needs batches of matrices that multiply}}
  %t = qexec.matmul(%l : memref<1x2x3xf32>, %r : memref<1x2x3xf32>) outs(%o : memref<1x2x3xf32>) workspace(%w : memref<8xi8>)
  return
}

// -----

func.func @output(%l: memref<1x2x3xf32>, %r: memref<1x3x4xf32>, %o: memref<1x4x2xf32>, %w: memref<8xi8>) {
  // expected-error @below {{needs batches of matrices that multiply}}
  %t = qexec.matmul(%l : memref<1x2x3xf32>, %r : memref<1x3x4xf32>) outs(%o : memref<1x4x2xf32>) workspace(%w : memref<8xi8>)
  return
}

// -----

func.func @inputs() {
  %b = qexec.buffer 16
  %v = qexec.view %b : memref<4xf32>
  // expected-error @below {{needs 3 inputs and 2 outputs, or 6 and 3}}
  %t = qexec.attention ins(%v, %v : memref<4xf32>, memref<4xf32>)
      outs(%v, %v : memref<4xf32>, memref<4xf32>) workspace(%v : memref<4xf32>) {scale = 1.0, dropout = 0.0}
  return
}

// -----

func.func @forward_outputs() {
  %b = qexec.buffer 16
  %v = qexec.view %b : memref<4xf32>
  // expected-error @below {{needs 3 inputs and 2 outputs, or 6 and 3}}
  %t = qexec.attention ins(%v, %v, %v : memref<4xf32>, memref<4xf32>, memref<4xf32>)
      outs(%v, %v, %v : memref<4xf32>, memref<4xf32>, memref<4xf32>) workspace(%v : memref<4xf32>) {scale = 1.0, dropout = 0.0}
  return
}

// -----

func.func @backward_outputs() {
  %b = qexec.buffer 16
  %v = qexec.view %b : memref<4xf32>
  // expected-error @below {{needs 3 inputs and 2 outputs, or 6 and 3}}
  %t = qexec.attention ins(%v, %v, %v, %v, %v, %v : memref<4xf32>, memref<4xf32>, memref<4xf32>, memref<4xf32>, memref<4xf32>, memref<4xf32>)
      outs(%v, %v : memref<4xf32>, memref<4xf32>) workspace(%v : memref<4xf32>) {scale = 1.0, dropout = 0.0}
  return
}

// -----

// expected-error @below {{takes three indices, then memrefs}}
qexec.kernel @no_memref rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index):
}

// -----

// expected-error @below {{takes three indices, then memrefs}}
qexec.kernel @positions rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: i64, %p: memref<4xf32>):
}

// -----

// expected-error @below {{takes three indices, then memrefs}}
qexec.kernel @scalar rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: f32):
}

// -----

// expected-error @below {{needs positive sizes}}
qexec.kernel @no_columns rows 2 columns 0 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: memref<4xf32>):
}

// -----

// expected-error @below {{needs positive sizes}}
qexec.kernel @no_chunk rows 2 columns 2 chunk 0 {
^bb0(%row: index, %column: index, %band: index, %p: memref<4xf32>):
}

// -----

// expected-error @below {{a chunk that divides the rows}}
qexec.kernel @ragged_chunk rows 3 columns 2 chunk 2 {
^bb0(%row: index, %column: index, %band: index, %p: memref<4xf32>):
}

// -----

qexec.kernel @position rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: memref<4xf32>):
  %x = arith.constant 1.0 : f32
  // expected-error @below {{needs a map from its indices to one position}}
  %0 = qexec.position affine_map<(i) -> (i, i)>(%row)
}

// -----

qexec.kernel @below rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: memref<4xf32>):
  %x = arith.constant 1.0 : f32
  // expected-error @below {{needs a map from its indices to one position}}
  %0 = qexec.below 1, affine_map<(i)[s] -> (i + s)>(%row)
}

// -----

qexec.kernel @load rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: memref<4xf32>):
  %x = arith.constant 1.0 : f32
  // expected-error @below {{needs a map from its indices to one position}}
  %0 = qexec.load %p[affine_map<(i, j) -> (i + j)>(%row)] : memref<4xf32>
}

// -----

qexec.kernel @accumulate rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: memref<4xf32>):
  %x = arith.constant 1.0 : f32
  // expected-error @below {{needs a map from its indices to one position}}
  qexec.accumulate %x, %p[affine_map<() -> (0)>(%row)] : memref<4xf32>
}

// -----

qexec.kernel @reduce rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: memref<4xf32>):
  %x = arith.constant 1.0 : f32
  // expected-error @below {{must be over a row or a column}}
  %0 = qexec.reduce element sum %x : f32
}

// -----

func.func @outside_a_kernel(%x: i64) {
  // expected-error @below {{expects parent op 'qexec.kernel'}}
  %0 = qexec.clamp %x to 4
  return
}
