# RUN: %python %s %t
# RUN: not %import %t/calls.pt2 2>&1 | FileCheck %s --implicit-check-not=error:
from archive import Graph, dtype, write

g = Graph()
x, vector, scalar, half = (g.input(name) for name in ("2x3xf32", "3xf32", "f32", "3x2xbf16"))
pair, grid, mask, empty = g.input("2xi64"), g.input("4x4xi64"), g.input("2x3xi1"), g.buffer("empty", "0xf32")


def call(name, *self_, gives="2x3xf32", **arguments):
    g.op(name, gives, *self_, **arguments)


# CHECK: error: cannot import aten.add.Tensor: argument 'other' is missing
call("add.Tensor", x)
# CHECK: error: {{.*}} argument 'dim' has a kind of value that is not supported
call("softmax.int", x, dim="last")
# CHECK: error: {{.*}} argument 'layout' has a kind of value that is not supported
call("zeros", size=[2, 3], layout={"as_layout": 1})
# CHECK: error: {{.*}} argument 'self' has no elements
call("sum", empty, gives="f32")
# CHECK: error: {{.*}} argument 'self' must hold floats, not i64
call("matmul", grid, other=grid)
# CHECK: error: {{.*}} out_dtype may only be float32, for 16-bit factors
call("mm.dtype", half, mat2=half, out_dtype=dtype("f64"))
# CHECK: error: cannot import aten.mm.dtype: it cannot multiply [3, 2] by [3, 2]
call("mm.dtype", half, mat2=half, out_dtype=dtype("f32"))
# CHECK: error: {{.*}} argument 'index' must hold integers, not f32
call("gather", x, dim=0, index=x)
# CHECK: error: {{.*}} argument 'mask' must hold bools, not f32
call("masked_fill.Scalar", x, mask=x, value=0)
# CHECK: error: {{.*}} argument 'dtype' is a dtype that is not supported
call("to.dtype", x, dtype=dtype("c64"))
# CHECK: error: {{.*}} argument 'pad' holds a number that is too large
call("pad", x, pad=[2**62, 2**62])
# CHECK: error: {{.*}} dimension 2 is out of range for rank 2
call("softmax.int", x, dim=2)
# CHECK: error: {{.*}} dimension 1 appears twice
call("permute", x, dims=[1, -1])
# CHECK: error: {{.*}} shapes [2, 3] and [2] do not broadcast
call("add.Tensor", x, other=pair)

# CHECK: error: {{.*}} it is not defined for bools
call("neg", mask)
# CHECK: error: {{.*}} it is not defined for floats
call("bitwise_not", x)
# CHECK: error: {{.*}} rounding_mode must be 'floor' or 'trunc'
call("div.Tensor_mode", x, other=x, rounding_mode="up")
# CHECK: error: {{.*}} for integers the exponent must be a Python number
call("pow.Tensor_Tensor", pair, exponent=pair)
# CHECK: error: {{.*}} approximate must be 'none' or 'tanh'
call("gelu", x, approximate="fast")
# CHECK: error: {{.*}} it cannot halve a size of 3
call("glu", x)
# CHECK: error: {{.*}} it needs one weight, or one for each channel
call("prelu", x, weight=x)

# CHECK: error: {{.*}} it gives the shape [-2], but the graph records [2, 3]
call("ones", size=[-2])
# CHECK: error: {{.*}} start, end and step do not make a range
call("arange.start_step", start=0, end=4, step=0)

# CHECK: error: {{.*}} it cannot reshape [2, 3] to [4, -1]
call("view", x, size=[4, -1])
# CHECK: error: {{.*}} it reinterprets bits
call("view.dtype", x, dtype=dtype("i32"))
# CHECK: error: {{.*}} start_dim comes after end_dim
call("flatten.using_ints", x, start_dim=1, end_dim=0)
# CHECK: error: {{.*}} it cannot expand [2, 3] to [3]
call("expand", x, size=[3])
# CHECK: error: {{.*}} it must list each of 2 dimensions
call("permute", x, dims=[0])
# CHECK: error: {{.*}} source and destination differ in length
call("movedim.intlist", x, source=[0, 1], destination=[0])
# CHECK: error: {{.*}} step must be positive
call("slice.Tensor", x, step=0)
# CHECK: error: {{.*}} the range does not fit a size of 2
call("narrow", x, dim=0, start=1, length=2)
# CHECK: error: {{.*}} index -3 is out of range for size 2
call("select.int", x, dim=0, index=-3)
# CHECK: error: {{.*}} the sizes [1, 2] do not add up to 2
call("split_with_sizes", x, split_sizes=[1, 2])
# CHECK: error: {{.*}} pieces must have a positive size and number
call("chunk", x, chunks=0)
# CHECK: error: {{.*}} there is no such diagonal
call("diagonal", x, offset=3)

# CHECK: error: {{.*}} it has no elements to join
call("cat", tensors=[empty])
# CHECK: error: cannot import aten.cat.default: it cannot join [2, 3] and [3]
call("cat", tensors=[x, vector])
# CHECK: error: cannot import aten.stack.default: it cannot join [2, 3] and [3]
call("stack", tensors=[x, vector])
# CHECK: error: {{.*}} it needs two amounts for each padded dimension
call("pad", x, pad=[1])
# CHECK: error: {{.*}} it cannot pad a size of 3 by [3, 0] in mode 'reflect'
call("pad", x, pad=[3, 0], mode="reflect", gives="2x6xf32")
# CHECK: error: {{.*}} shifts and dims differ in length
call("roll", x, shifts=[1], dims=[0, 1])
# CHECK: error: {{.*}} it needs a matrix
call("tril", vector)

# CHECK: error: cannot import aten.index.Tensor: a mask makes the number of elements depend on its values
call("index.Tensor", x, indices=[mask])
# CHECK: error: cannot import aten.index_put.default: a mask makes the number of elements depend on its values
call("index_put", x, indices=[mask], values=vector)
# CHECK: error: {{.*}} the mask's shape does not match the tensor's
call("index_put", vector, indices=[mask], values=scalar)
# CHECK: error: {{.*}} it needs integer indices, for at most 1 dimensions
call("index.Tensor", vector, indices=[pair, pair])
# CHECK: error: {{.*}} the indices' shapes do not broadcast
call("index.Tensor", x, indices=[pair, grid])
# CHECK: error: {{.*}} it has no indices
call("index.Tensor", x, indices={"as_tensors": []})
# CHECK: error: {{.*}} values of shape [3] do not fit [2, 2]
call("index_put", x, indices=[None, pair], values=vector)
# CHECK: error: cannot import aten.gather.default: an index of shape [4, 4] does not fit [2, 3]
call("gather", x, dim=0, index=grid)
# CHECK: error: cannot import aten.take_along_dim.default: an index of shape [4, 4] does not fit [2, 3]
call("take_along_dim", x, dim=0, indices=grid)
# CHECK: error: {{.*}} sparse gradients are not supported
call("gather", x, dim=0, index=grid, sparse_grad=True)
# CHECK: error: {{.*}} scale_grad_by_freq and sparse are not supported
call("embedding", weight=x, indices=pair, sparse=True)
# CHECK: error: {{.*}} the weight must be a matrix
call("embedding", weight=vector, indices=pair)

# CHECK: error: cannot import aten.mean.default: it needs floats
call("mean", pair)
# CHECK: error: {{.*}} matrix norms other than the default are not supported
call("linalg_norm", x, ord=2)
# CHECK: error: {{.*}} n is out of range
call("diff", x, n=3)
# CHECK: error: cannot import aten.diff.default: it cannot join [2, 3] and [3]
call("diff", x, prepend=vector)

# CHECK: error: {{.*}} it mixes f32 and bf16, which needs autocast
call("matmul", x, other=half)
# CHECK: error: {{.*}} it cannot multiply [2, 3] by [2, 3]
call("matmul", x, other=x)
# CHECK: error: {{.*}} it cannot add [3] to [2, 2]
call("linear", input=x, weight=x, bias=vector)
# CHECK: error: {{.*}} the weight must be a matrix or a vector
call("linear", input=x, weight=g.input("2x2x3xf32"))
# CHECK: error: {{.*}} 'ii->i' does not fit its operands
call("einsum", equation="ii->i", tensors=[x])

# CHECK: error: {{.*}} the shape [2, 3] does not end in [2]
call("layer_norm", input=x, normalized_shape=[2])
# CHECK: error: {{.*}} argument 'weight' must have 3 elements
call("layer_norm", input=x, normalized_shape=[3], weight=x)
# CHECK: error: {{.*}} num_groups must divide the channels
call("group_norm", input=x, num_groups=2)
# CHECK: error: {{.*}} outside training it needs running statistics
call("batch_norm", input=x, training=False, momentum=0.1, eps=0.1)
# CHECK: error: {{.*}} it needs a dimension of channels
call("feature_dropout", input=vector, p=0.5, train=True)
# CHECK: error: {{.*}} argument 'p' must lie between 0 and 1
call("dropout", input=x, p=float("nan"), train=True)
# CHECK: error: {{.*}} a query, key and value of [2, 3], [2, 3] and [3] do not agree
call("scaled_dot_product_attention", query=x, key=x, value=vector)
# CHECK: error: {{.*}} the mask must be bools or floats that broadcast to [1, 2, 2]
call("scaled_dot_product_attention", query=x, key=x, value=x, attn_mask=mask)

# CHECK: error: {{.*}} reduction must be none, mean or sum
call("mse_loss", x, target=x, reduction=3)
# CHECK: error: {{.*}} it needs a dimension of classes
call("nll_loss_nd", scalar, target=pair)
# CHECK: error: {{.*}} it needs one weight for each class
call("cross_entropy_loss", x, target=pair, weight=x)
# CHECK: error: {{.*}} it needs integer labels of shape [2]
call("cross_entropy_loss", x, target=grid)
# CHECK: error: {{.*}} label_smoothing must lie between 0 and 1
call("cross_entropy_loss", x, target=pair, label_smoothing=2.0)

write("calls", g.archive())
