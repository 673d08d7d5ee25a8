// RUN: quipc-opt %s --split-input-file --verify-diagnostics

func.func @unknown_state() {
  // expected-error @below {{@w is not a state}}
  %0 = quip.read @w : tensor<2xf32>
  return
}

// -----

quip.state @w parameter : tensor<2xf32>
func.func @read_type() {
  // expected-error @below {{@w has type 'tensor<2xf32>'}}
  %0 = quip.read @w : tensor<3xf32>
  return
}

// -----

quip.state @w parameter : tensor<2xf32>
func.func @write_type(%x: tensor<2xf64>) {
  // expected-error @below {{@w has type 'tensor<2xf32>'}}
  quip.write @w, %x : tensor<2xf64>
  return
}

// -----

func.func @write_function(%x: tensor<2xf32>) {
  // expected-error @below {{@write_function is not a state}}
  quip.write @write_function, %x : tensor<2xf32>
  return
}

// -----

// expected-error @below {{@train is not defined}}
quip.program "step" [@train]

// -----

func.func @nested_state() {
  // expected-error @below {{expects parent op 'builtin.module'}}
  quip.state @w parameter : tensor<2xf32>
  return
}

// -----

func.func @empty(%x: tensor<0xf32>) {
  // expected-error @below {{must be non-empty static tensor}}
  %0 = quip.neg %x : tensor<0xf32>
  return
}

// -----

func.func @dynamic(%x: tensor<?xf32>) {
  // expected-error @below {{must be non-empty static tensor}}
  %0 = quip.neg %x : tensor<?xf32>
  return
}

// -----

func.func @integer_exp(%x: tensor<2xi64>) {
  // expected-error @below {{tensor of floats}}
  %0 = quip.exp %x : tensor<2xi64>
  return
}

// -----

func.func @float_and(%x: tensor<2xf32>) {
  // expected-error @below {{tensor of integers}}
  %0 = quip.and %x, %x : tensor<2xf32>
  return
}

// -----

func.func @implicit_broadcast(%x: tensor<2xf32>, %y: tensor<1xf32>) {
  // expected-error @below {{same shape}}
  %0 = "quip.add"(%x, %y) : (tensor<2xf32>, tensor<1xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @implicit_cast(%x: tensor<2xf32>, %y: tensor<2xf16>) {
  // expected-error @below {{requires the same type}}
  %0 = "quip.add"(%x, %y) : (tensor<2xf32>, tensor<2xf16>) -> tensor<2xf32>
  return
}

// -----

func.func @reshaping_convert(%x: tensor<2xf32>) {
  // expected-error @below {{same shape}}
  %0 = quip.convert %x : tensor<2xf32> -> tensor<3xf16>
  return
}

// -----

func.func @table() {
  // expected-error @below {{must hold one number}}
  %0 = quip.constant dense<[1, 2]> : tensor<2xi64>
  return
}

// -----

func.func @key(%x: tensor<1xi64>) {
  // expected-error @below {{needs a scalar key}}
  %0 = quip.random_bits %x from 0 : tensor<1xi64> -> tensor<4xi64>
  return
}

// -----

func.func @reshape(%x: tensor<2x3xf32>) {
  // expected-error @below {{changes the number of elements}}
  %0 = quip.reshape %x : tensor<2x3xf32> -> tensor<5xf32>
  return
}

// -----

func.func @casting_view(%x: tensor<2xf32>) {
  // expected-error @below {{same element type}}
  %0 = quip.reshape %x : tensor<2xf32> -> tensor<2xf16>
  return
}

// -----

func.func @broadcast_size(%x: tensor<2xf32>) {
  // expected-error @below {{may only repeat dimensions of size 1}}
  %0 = quip.broadcast %x : tensor<2xf32> -> tensor<4xf32>
  return
}

// -----

func.func @broadcast_rank(%x: tensor<1xf32>) {
  // expected-error @below {{may only repeat dimensions of size 1}}
  %0 = quip.broadcast %x : tensor<1xf32> -> tensor<1x4xf32>
  return
}

// -----

func.func @repeated_dimension(%x: tensor<2x2xf32>) {
  // expected-error @below {{needs a permutation}}
  %0 = quip.transpose %x [0, 0] : tensor<2x2xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @transposed_shape(%x: tensor<2x3xf32>) {
  // expected-error @below {{result is not the permuted input}}
  %0 = quip.transpose %x [1, 0] : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @slice_dimension(%x: tensor<4xf32>) {
  // expected-error @below {{has no dimension 1}}
  %0 = quip.slice %x dim 1 from 0 step 1 : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @slice_other_dimension(%x: tensor<4x4xf32>) {
  // expected-error @below {{shapes must agree outside dimension 0}}
  %0 = quip.slice %x dim 0 from 0 step 1 : tensor<4x4xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @slice_end(%x: tensor<4xf32>) {
  // expected-error @below {{reaches outside its input}}
  %0 = quip.slice %x dim 0 from 2 step 2 : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @slice_start(%x: tensor<4xf32>) {
  // expected-error @below {{reaches outside its input}}
  %0 = quip.slice %x dim 0 from -1 step 1 : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @slice_step(%x: tensor<4xf32>) {
  // expected-error @below {{reaches outside its input}}
  %0 = quip.slice %x dim 0 from 0 step 0 : tensor<4xf32> -> tensor<2xf32>
  return
}

// -----

func.func @concat_rank(%x: tensor<2xf32>) {
  // expected-error @below {{shapes must agree outside dimension 0}}
  %0 = quip.concat %x, %x dim 0 : tensor<2xf32>, tensor<2xf32> -> tensor<4x1xf32>
  return
}

// -----

func.func @concat_total(%x: tensor<2xf32>) {
  // expected-error @below {{sizes do not add up}}
  %0 = quip.concat %x, %x dim 0 : tensor<2xf32>, tensor<2xf32> -> tensor<5xf32>
  return
}

// -----

func.func @gather(%x: tensor<4x3xf32>, %i: tensor<2x2xi64>) {
  // expected-error @below {{shapes must agree outside dimension 0}}
  %0 = quip.gather %x[%i] dim 0 : (tensor<4x3xf32>, tensor<2x2xi64>) -> tensor<2x2xf32>
  return
}

// -----

func.func @narrow_indices(%x: tensor<4xf32>, %i: tensor<2xi32>) {
  // expected-error @below {{tensor of i64}}
  %0 = quip.gather %x[%i] dim 0 : (tensor<4xf32>, tensor<2xi32>) -> tensor<2xf32>
  return
}

// -----

func.func @scatter(%x: tensor<4xf32>, %i: tensor<4xi64>) {
  // expected-error @below {{has no dimension -1}}
  %0 = quip.scatter_add %x[%i], %x dim -1 : (tensor<4xf32>, tensor<4xi64>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @narrow_scatter(%x: tensor<4xbf16>, %i: tensor<4xi64>) {
  // expected-error @below {{tensor of f32 or f64}}
  %0 = quip.scatter_add %x[%i], %x dim 0 : (tensor<4xbf16>, tensor<4xi64>, tensor<4xbf16>) -> tensor<4xbf16>
  return
}

// -----

func.func @reduce_dimension(%x: tensor<4xf32>) {
  // expected-error @below {{has no dimension 1}}
  %0 = quip.reduce sum %x [1] : tensor<4xf32> -> tensor<1xf32>
  return
}

// -----

func.func @reduce_rank(%x: tensor<4xf32>) {
  // expected-error @below {{result must be the input with size 1}}
  %0 = quip.reduce sum %x [0] : tensor<4xf32> -> tensor<f32>
  return
}

// -----

func.func @narrow_float_sum(%x: tensor<4xbf16>) {
  // expected-error @below {{cannot take the sum of 'bf16'}}
  %0 = quip.reduce sum %x [0] : tensor<4xbf16> -> tensor<1xbf16>
  return
}

// -----

func.func @narrow_integer_sum(%x: tensor<4xi32>) {
  // expected-error @below {{cannot take the sum of 'i32'}}
  %0 = quip.reduce sum %x [0] : tensor<4xi32> -> tensor<1xi32>
  return
}

// -----

func.func @integer_mean(%x: tensor<4xi64>) {
  // expected-error @below {{cannot take the mean of 'i64'}}
  %0 = quip.reduce mean %x [0] : tensor<4xi64> -> tensor<1xi64>
  return
}

// -----

func.func @vectors(%x: tensor<4xf32>) {
  // expected-error @below {{needs two matrices}}
  %0 = quip.matmul %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>
  return
}

// -----

func.func @inner_size(%x: tensor<2x3xf32>) {
  // expected-error @below {{shapes do not multiply}}
  %0 = quip.matmul %x, %x : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @batch_size(%x: tensor<2x3x3xf32>, %y: tensor<1x3x3xf32>) {
  // expected-error @below {{shapes do not multiply}}
  %0 = quip.matmul %x, %y : (tensor<2x3x3xf32>, tensor<1x3x3xf32>) -> tensor<2x3x3xf32>
  return
}

// -----

func.func @product_shape(%x: tensor<2x2xf32>) {
  // expected-error @below {{shapes do not multiply}}
  %0 = quip.matmul %x, %x : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @product_type(%x: tensor<2x2xf32>) {
  // expected-error @below {{cannot give 'bf16' from 'f32'}}
  %0 = quip.matmul %x, %x : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xbf16>
  return
}

// -----

func.func @addend(%x: tensor<2x2xbf16>) {
  // expected-error @below {{addend must have the result's type}}
  %0 = quip.matmul %x, %x plus %x : (tensor<2x2xbf16>, tensor<2x2xbf16>, tensor<2x2xbf16>) -> tensor<2x2xf32>
  return
}

// -----

func.func @softmax(%x: tensor<f32>) {
  // expected-error @below {{needs at least one dimension}}
  %0 = quip.softmax %x : tensor<f32>
  return
}

// -----

func.func @log_softmax(%x: tensor<f32>) {
  // expected-error @below {{needs at least one dimension}}
  %0 = quip.log_softmax %x : tensor<f32>
  return
}

// -----

func.func @normalize(%x: tensor<f32>) {
  // expected-error @below {{needs at least one dimension}}
  %0 = quip.normalize %x {epsilon = 0.0} : tensor<f32>
  return
}

// -----

func.func @cumsum(%x: tensor<f32>) {
  // expected-error @below {{needs at least one dimension}}
  %0 = quip.cumsum %x : tensor<f32>
  return
}

// -----

func.func @labels(%x: tensor<2x3xf32>, %i: tensor<3xi64>) {
  // expected-error @below {{needs a matrix of logits and a label for each row}}
  %0 = quip.cross_entropy %x, %i : (tensor<2x3xf32>, tensor<3xi64>) -> tensor<3xf32>
  return
}

// -----

func.func @probability(%x: tensor<2xf32>) {
  // expected-error @below {{must lie between 0 and 1}}
  %0 = quip.dropout %x {probability = 1.5, stream = 0 : si64} : tensor<2xf32>
  return
}

// -----

func.func @nan_probability(%x: tensor<2xf32>) {
  // expected-error @below {{must lie between 0 and 1}}
  %0 = quip.dropout %x {probability = 0x7FF8000000000000 : f64, stream = 0 : si64} : tensor<2xf32>
  return
}

// -----

func.func @all_reduce_mean(%x: tensor<4xf32>) {
  // expected-error @below {{takes a sum, a max or a min}}
  %0 = quip.all_reduce mean %x : tensor<4xf32>
  return
}

// -----

func.func @narrow_votes(%x: tensor<3xf32>) {
  // expected-error @below {{f64}}
  %0 = quip.agree %x : tensor<3xf32>
  return
}

// -----

func.func @short_shard(%x: tensor<4xf32>) {
  // expected-error @below {{needs flat shards that cover its result}}
  %0 = quip.all_gather %x : tensor<4xf32> -> tensor<2x4xf32>
  return
}

// -----

func.func @uneven_shards(%x: tensor<4xf32>) {
  // expected-error @below {{needs a flat input of one shard for each rank}}
  %0 = quip.reduce_scatter %x : tensor<4xf32> -> tensor<3xf32>
  return
}
