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

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @no_library_op(%m: !m) {
  // expected-error @below {{must hold one library op, on its body's arguments}}
  %call = qexec.call ins(%m, %m : !m, !m) outs(%m : !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.add %lhs, %rhs : !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @two_ops(%m: !m) {
  // expected-error @below {{must hold one library op, on its body's arguments}}
  %call = qexec.call ins(%m, %m : !m, !m) outs(%m : !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
    %1 = quip.neg %0 : !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @swapped_arguments(%m: !m) {
  // expected-error @below {{must hold one library op, on its body's arguments}}
  %call = qexec.call ins(%m, %m : !m, !m) outs(%m : !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %rhs, %lhs : (!t, !t) -> !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @missing_input(%m: !m) {
  // expected-error @below {{needs a view for each of its op's tensors}}
  %call = qexec.call ins(%m : !m) outs(%m : !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @extra_output(%m: !m) {
  // expected-error @below {{needs a view for each of its op's tensors}}
  %call = qexec.call ins(%m, %m : !m, !m) outs(%m, %m : !m, !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @batch(%m: !m, %batch: memref<1x2x2xf32>) {
  // expected-error @below {{needs a view for each of its op's tensors}}
  %call = qexec.call ins(%m, %batch : !m, memref<1x2x2xf32>) outs(%m : !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @inner_size(%m: !m, %wide: memref<2x3xf32>) {
  // expected-error @below {{needs a view for each of its op's tensors}}
  %call = qexec.call ins(%wide, %m : memref<2x3xf32>, !m) outs(%m : !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @output_shape(%m: !m, %flat: memref<4xf32>) {
  // expected-error @below {{needs a view for each of its op's tensors}}
  %call = qexec.call ins(%m, %m : !m, !m) outs(%flat : memref<4xf32>) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @output_element(%m: !m, %half: memref<2x2xf16>) {
  // expected-error @below {{needs a view for each of its op's tensors}}
  %call = qexec.call ins(%m, %m : !m, !m) outs(%half : memref<2x2xf16>) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
func.func @link_in_epilogue(%m: !m) {
  // expected-error @below {{can hold only launches and plain calls, without edges}}
  %call = qexec.call ins(%m, %m : !m, !m) outs(%m : !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
  } epilogue {
    %0 = qexec.send 0 phase 0 (%m : !m)
  }
  return
}

// -----

!m = memref<2x2xf32>
!t = tensor<2x2xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}
func.func @nested_epilogue(%m: !m) {
  // expected-error @below {{can hold only launches and plain calls, without edges}}
  %call = qexec.call ins(%m, %m : !m, !m) outs(%m : !m) workspace(%m : !m) {
  ^bb0(%lhs: !t, %rhs: !t):
    %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
  } epilogue {
    %inner = qexec.call ins(%m, %m : !m, !m) outs(%m : !m) workspace(%m : !m) {
    ^bb0(%lhs: !t, %rhs: !t):
      %0 = quip.matmul %lhs, %rhs : (!t, !t) -> !t
    } epilogue {
      %0 = qexec.launch @k outs(%m : !m)
    }
  }
  return
}

// -----

!m = memref<2x2xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}
func.func @edge_into_alternative(%m: !m) {
  %first = qexec.launch @k outs(%m : !m)
  // expected-error @below {{can hold only launches and plain calls, without edges}}
  %choice = qexec.choice {
    %0 = qexec.launch @k outs(%m : !m) after(%first)
  }
  return
}

// -----

!m = memref<2x2xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}
func.func @edge_within_alternative(%m: !m) {
  // expected-error @below {{can hold only launches and plain calls, without edges}}
  %choice = qexec.choice {
    %0 = qexec.launch @k outs(%m : !m)
  }, {
    %0 = qexec.launch @k outs(%m : !m)
    %1 = qexec.launch @k outs(%m : !m) after(%0)
  }
  return
}

// -----

!m = memref<2x2xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}
func.func @nested_choice(%m: !m) {
  // expected-error @below {{can hold only launches and plain calls, without edges}}
  %choice = qexec.choice {
    %0 = qexec.choice {
      %1 = qexec.launch @k outs(%m : !m)
    }
  }
  return
}

// -----

func.func @buffer_in_alternative() {
  // expected-error @below {{can hold only launches and plain calls, without edges}}
  %choice = qexec.choice {
    %0 = qexec.buffer 4
  }
  return
}

// -----

func.func @no_alternative() {
  // expected-error @below {{needs alternatives, each with a command}}
  %choice = "qexec.choice"() : () -> !qexec.token
  return
}

// -----

!m = memref<2x2xf32>
qexec.external_kernel @k "k" blocks 1 threads 1 {source = "", shared_bytes = 0 : si64, resident_cluster = 0 : si64}
func.func @empty_alternative(%m: !m) {
  // expected-error @below {{needs alternatives, each with a command}}
  %choice = qexec.choice {
    %0 = qexec.launch @k outs(%m : !m)
  }, {
  ^bb0:
  }
  return
}

// -----

!m = memref<2x2xf32>
qexec.kernel @k rows 2 columns 2 chunk 1 {
^bb0(%row: index, %column: index, %band: index, %p: !m):
}
func.func @arguments(%m: !m) {
  // expected-error @below {{has arguments, which a generated kernel does not take}}
  %0 = qexec.launch @k outs(%m : !m)
      {arguments = #qexec.arguments<bytes = dense<0> : vector<8xi8>, fields = [], passed = [0]>}
  return
}

// -----

func.func @host_buffer_on_the_device() {
  // expected-error @below {{lies in a segment of another space}}
  %b = qexec.buffer 4 on host in 4 at 0
  return
}

// -----

func.func @device_buffer_on_the_host() {
  // expected-error @below {{lies in a segment of another space}}
  %b = qexec.buffer 4 in 5 at 0
  return
}

// -----

// expected-error @below {{requires attribute 'source'}}
qexec.external_kernel @k "k" blocks 1 threads 1 {shared_bytes = 0 : si64, resident_cluster = 0 : si64}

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
