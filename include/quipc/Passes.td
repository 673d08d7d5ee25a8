#ifndef QUIPC_PASSES_TD
#define QUIPC_PASSES_TD

include "mlir/Pass/PassBase.td"

// lib/Pipeline/Pipeline.cpp has the order. The examples leave out types, constants
// and views where those do not matter. Each pass has whole ones in the test that is
// named after it.

class ModulePass<string flag> : Pass<flag, "::mlir::ModuleOp">;
class FunctionPass<string flag> : Pass<flag, "::mlir::func::FuncOp">;

//===----------------------------------------------------------------------===//
// lib/Training
//===----------------------------------------------------------------------===//

def DeclareProgramsPass : ModulePass<"quip-declare-programs"> {
  let summary = "Declares the entry points, and stages writes to module buffers";
  let description = [{
    A program is a list of functions that the runtime launches as one CUDA graph:
    "step" trains, "gradients" stops before the update, "evaluate" runs `@eval`, and
    "refresh" recomputes what is derived from the weights. Later passes add
    functions to these lists.

    A function that writes a module buffer, such as a running mean, works on a copy,
    so that a skipped step or an evaluation leaves the buffer as it was.

        func.func @train() ... {
          %old = quip.read @mean
          ...
          quip.write @mean, %new

    becomes

        func.func @train() ... {
          %old = quip.read @"mean in train.internal"
          ...
          quip.write @"mean in train.internal", %new
        }
        quip.program "refresh" []
        quip.program "step" [@train.copy_buffers, @train]
        quip.program "gradients" [@train.copy_buffers, @train]
  }];
  let options = [Option<"verification", "verification", "bool", "false",
                        "Add a copy of the training function without dropout">];
}

def LowerIndexChecksPass : ModulePass<"quip-lower-index-checks"> {
  let summary = "Turns index checks into faults that a run reports";
  let description = [{
    Kernels clamp their indices, and cannot raise an error. So each check writes the
    first bad position to a status word, which stops the update and which the host
    reads after the step. Indices that are known when compiling are checked at once.

        %checked = quip.check_index %labels in 0 to 10 : tensor<4xi64>

    becomes `%labels` itself, beside

        %low = quip.compare lt %labels, %zero
        %high = quip.compare ge %labels, %ten
        %bad = quip.or %low, %high
        %positions = quip.select %bad, %iota, %none
        %first = quip.reduce min %positions [0]
        ...
        quip.write @check0.index_fault, %scalar combine min
  }];
}

def WeighMicroBatchesPass : ModulePass<"quip-weigh-micro-batches"> {
  let summary = "Rewrites each part's loss as its share of the step's loss";
  let description = [{
    A part is one micro-batch of one rank. A function with `quip.unsplit_rows`
    is that of the whole batch, and is first shrunk to one part. With 4 parts,

        %sum = quip.reduce sum %y [0] : tensor<8xf32> -> tensor<1xf32>
        %loss = quip.add %sum, %penalty
        quip.write @loss, %loss

    becomes

        %sum = quip.reduce sum %y [0] : tensor<2xf32> -> tensor<1xf32>
        %share = quip.div %penalty, %four
        %loss = quip.add %sum, %share
        quip.write @loss, %loss combine sum

    With `quip.accumulate` on the module, the parts' own losses are averaged or
    added instead.
  }];
}

def LowerDropoutPass : ModulePass<"quip-lower-dropout"> {
  let summary = "Draws dropout masks from the counter-based generator";
  let description = [{
    A mask is a hash of the seed, the step, the micro-batch, the op's `stream` and
    the element's position. It needs no generator state, so the backward pass can
    compute it again instead of keeping it.

        %y = quip.dropout %x {probability = 0.5, stream = 3 : si64} : tensor<8xf32>

    becomes

        %state = quip.read @random_state : tensor<2xi64>
        ...
        %own = quip.random_bits %key from 3 : tensor<i64> -> tensor<i64>
        %bits = quip.random_bits %own from 0 : tensor<i64> -> tensor<8xi64>
        %keeps = quip.compare ge %bits, %threshold
        %mask = quip.select %keeps, %two, %zero
        %y = quip.mul %x, %mask
  }];
}

def AddOptimizerPass : ModulePass<"quip-add-optimizer"> {
  let summary = "Lays parameters side by side, and adds the update to the step";
  let description = [{
    Parameters of one group and type share a flat buffer, called a slab, and so do
    their gradients and each slot of optimizer state. One elementwise kernel then
    updates them all, and also writes the 16-bit copies that the next forward pass
    reads. `@update` first takes the gradient norm, and keeps the old values if the
    step is to be skipped. The rules themselves are in lib/Optimizers.

        module attributes {quip.optimizer = #quip.optimizer<kind = "sgd", groups = [
            <parameters = [@a, @b], options = {lr = 0.1}>]>} {
          quip.state @a parameter : tensor<128xf32>
          quip.state @b parameter : tensor<128xf32>
          quip.program "step" [@train]

    becomes

        quip.state @a parameter {slab = @parameter_slab0.internal}
        quip.state @b parameter {slab = @parameter_slab0.internal, start = 128 : si64}
        quip.program "step" [@train, @update]
        func.func @update() {
          ...
          %old = quip.read @parameter_slab0.internal : tensor<256xf32>
          ...
          %new = quip.sub %old, %change
          %kept = quip.select %isFinite, %new, %old
          quip.write @parameter_slab0.internal, %kept
  }];
  let options = [
    Option<"clipGradNorm", "clip-grad-norm", "double", "0", "The largest gradient norm; 0 for none">,
    Option<"skipNonfinite", "skip-nonfinite", "bool", "true",
           "Skip a step whose loss or gradients are not finite">,
    Option<"keepsCopies", "keeps-copies", "bool", "true", "Keep 16-bit copies of the weights from step to step">
  ];
}

def LowerAccumulationPass : ModulePass<"quip-lower-accumulation"> {
  let summary = "Turns writes that combine micro-batches into a reset and updates";
  let description = [{
    This is gradient accumulation. With one micro-batch, `combine` is just dropped.
    With several ranks, a function that all-reduces the totals follows the last
    micro-batch. With 2 micro-batches,

        quip.program "step" [@train]
        ...
          quip.write @gradient, %part combine sum

    becomes

        quip.program "step" [@train.reset, @train]
        ...
          %total = quip.read @gradient
          %sum = quip.add %total, %part
          quip.write @gradient, %sum
        ...
        func.func @train.reset() {
          quip.write @gradient, %zeros
  }];
}

def ScaleLossPass : ModulePass<"quip-scale-loss"> {
  let summary = "Multiplies the loss's gradient by the loss scale, for fp16";
  let description = [{
    This is dynamic loss scaling, as in PyTorch's `GradScaler`. The pass declares
    the scale, with a count of good steps beside it, and starts it at 2^16 unless a
    checkpoint has set it. Where that state exists, `quip-differentiate` starts the
    backward pass from it, and `quip-add-optimizer` unscales the gradients and
    adapts it. Other precisions are left alone.

        module attributes {quip.precision = #quip.precision<fp16>} {
          quip.program "refresh" []

    becomes

        quip.program "refresh" [@start_loss_scale]
        quip.state @loss_scale loss_scale : tensor<2xf64>
        func.func @start_loss_scale() {
          %old = quip.read @loss_scale
          ...
          %new = quip.select %isUnset, %first, %old
          quip.write @loss_scale, %new
  }];
}

//===----------------------------------------------------------------------===//
// lib/Partition
//===----------------------------------------------------------------------===//

def PartitionPass : ModulePass<"quip-partition"> {
  let summary = "Cuts the forward pass into stages, and gives each a device";
  let description = [{
    This plans pipeline parallelism. The cost model chooses cuts that balance the
    stages' times within their memory budgets, and a `quip.transfer` carries each
    value that crosses one. It runs before differentiation: the derivative of a
    transfer is the opposite transfer, so each op's backward lands on that op's
    stage. A weight that two devices use gets a replica. With `devices=2`,

        %h = quip.matmul %x, %first ... loc("layers.0")
        %y = quip.matmul %h, %second ... loc("layers.1")

    becomes

        quip.state @first parameter {device = 0 : si64}
        quip.state @second parameter {device = 1 : si64}
        ...
        %h = quip.matmul %x, %first
        %sent = quip.transfer %h from 0 to 1
        %y = quip.matmul %sent, %second
  }];
  let options = [
    Option<"devices", "devices", "int64_t", "1", "The number of devices">,
    ListOption<"placement", "placement", "std::string", "MODULE=DEVICE, to override the cost model">,
    ListOption<"budgets", "budgets", "int64_t", "The bytes that each device has">
  ];
}

def SplitDevicesPass : ModulePass<"quip-split-devices"> {
  let summary = "Gives each device a module of its own, with channels for transfers";
  let description = [{
    A device keeps the states that live on it, and the ops that those and its sends
    need. Each transfer becomes a write and a read of the two ends of a channel,
    which is a bounded queue. Each loss function gets its device's 1F1B order as
    `quip.schedule`, in which a phase is one stage's forward or backward pass. Later
    passes run on each module as if it were a whole step. A step of one stage is
    left alone.

        %h = quip.mul %x, %first
        %sent = quip.transfer %h from 0 to 1
        %y = quip.mul %sent, %second

    becomes

        module @device0 ...
          %h = quip.mul %x, %first
          quip.write @send0.internal, %h
        module @device1 ...
          %sent = quip.read @receive0.internal {phase = 1 : si64}
          %y = quip.mul %sent, %second
  }];
}

def VerifyLinksPass : ModulePass<"qexec-verify-links"> {
  let summary = "Proves that the devices' programs together cannot deadlock";
  let description = [{
    Links are the commands that wait for other devices: sends, receives and
    collectives. The pass simulates each program on all devices, and checks that
    every message is received with the size and the micro-batch that it was sent
    with. A channel has one sender and one receiver, so if one run ends, all do. It
    changes nothing.

        module @device0 ...
          %0 = qexec.receive 1 phase 0 (...)
          %1 = qexec.send 0 phase 0 (...) after(%0)
        module @device1 ...
          %0 = qexec.receive 0 phase 0 (...)
          %1 = qexec.send 1 phase 0 (...) after(%0)

    gives

        error: ... would keep device 0 waiting for ever
  }];
  let dependentDialects = ["::quipc::quip::QuipDialect"];
}

//===----------------------------------------------------------------------===//
// lib/Sharding
//===----------------------------------------------------------------------===//

def ShardStatePass : ModulePass<"quip-shard-state"> {
  let summary = "Divides large gradients and weights among the ranks";
  let description = [{
    `quip.sharding` says how far to go. At every level each large gradient becomes a
    shard, and `quip-add-optimizer` shards the state beside it. At `optimizer` the
    micro-batches still add up whole gradients, in states of their own. From
    `gradients` on, each is scattered as soon as it is computed. At `weights` the
    trainable and frozen weights become shards too, which are rounded to 16 bits
    before they are gathered. With 2 ranks,

        quip.state @w parameter : tensor<8x4xf32>
        ...
          %w = quip.read @w
          %half = quip.convert %w : tensor<8x4xf32> -> tensor<8x4xbf16>
          ...
          quip.write @w.gradient, %gradient combine sum

    becomes

        quip.state @w parameter {whole = tensor<8x4xf32>} : tensor<16xf32>
        ...
          %w = quip.read @w
          %own = quip.convert %w : tensor<16xf32> -> tensor<16xbf16>
          %half = quip.all_gather %own : tensor<16xbf16> -> tensor<8x4xbf16>
          ...
          %share = quip.reduce_scatter %gradient : tensor<32xf32> -> tensor<16xf32>
          quip.write @w.gradient, %share combine sum
  }];
}

def PlaceGathersPass : ModulePass<"quip-place-gathers"> {
  let summary = "Gathers each weight shortly before it is needed, and again after a long pause";
  let description = [{
    A weight is gathered again for a use in another phase, or if many others have
    been used since its last. Each gather then moves up before the uses of the ones
    ahead of it, so that it runs beside those.

        %a = quip.all_gather %a_shard
        %b = quip.all_gather %b_shard
        %c = quip.all_gather %c_shard
        %1 = quip.matmul %0, %a
        %2 = quip.matmul %1, %b
        %3 = quip.matmul %2, %c
        %4 = quip.matmul %3, %a

    becomes

        %a = quip.all_gather %a_shard
        %b = quip.all_gather %b_shard
        %1 = quip.matmul %0, %a
        %c = quip.all_gather %c_shard
        %2 = quip.matmul %1, %b
        %again = quip.all_gather %a_shard
        %3 = quip.matmul %2, %c
        %4 = quip.matmul %3, %again
  }];
}

//===----------------------------------------------------------------------===//
// lib/Autodiff
//===----------------------------------------------------------------------===//

def DifferentiatePass : ModulePass<"quip-differentiate"> {
  let summary = "Adds the backward pass, which writes each parameter's gradient";
  let description = [{
    This is reverse-mode automatic differentiation. It goes from the loss back to
    the parameters, and asks each op's vector-Jacobian product (VJP) rule for its
    operands' gradients. The backward ops join the same function and use the forward
    values directly, so later passes decide what is kept and what is recomputed.

        %loss = quip.mul %w, %x : tensor<f32>
        quip.write @loss, %loss

    becomes

        %loss = quip.mul %w, %x : tensor<f32>
        quip.write @loss, %loss
        quip.write @w.gradient, %x combine sum
  }];
  let options = [Option<"allowUnused", "allow-unused", "bool", "false",
                        "Freeze parameters that the loss does not depend on">];
}

//===----------------------------------------------------------------------===//
// lib/Transforms
//===----------------------------------------------------------------------===//

def SimplifyPass : FunctionPass<"quip-simplify"> {
  let summary = "Folds constants and index arithmetic, and removes repeated and dead work";
  let description = [{
    This is canonicalization, with common subexpression and dead code elimination.
    It runs several times, so that other passes can build naive IR.

        %t = quip.transpose %x [1, 0]
        %back = quip.transpose %t [1, 0]
        %a = quip.exp %back
        %b = quip.exp %x
        %sum = quip.add %a, %b

    becomes

        %a = quip.exp %x
        %sum = quip.add %a, %a
  }];
}

def SelectAttentionPass : ModulePass<"quip-select-attention"> {
  let summary = "Chooses the fused kernel or plain products for each attention";
  let description = [{
    If a provider can run the attention, it becomes one library call. A mask that is
    more than a band gets spans, which tell the kernels what to skip, and which all
    layers share. Otherwise the attention becomes two GEMMs around a softmax, with
    its region applied to the whole tensor of scores, and the plan lists it with
    the provider's reason.

        %0 = quip.attention %q, %k, %v {causal, scale = 0.125}

    becomes

        %0, %stats = quip.fused_attention %q, %k, %v {causal, scale = 0.125, ...}
  }];
}

def ChunkHeadPass : ModulePass<"quip-chunk-head"> {
  let summary = "Computes large logits and their loss a few rows at a time";
  let description = [{
    A language model's logits are often its largest tensor, although the loss
    reduces each row to one number. Such a GEMM is split by rows. This runs before
    differentiation, so any loss gets its gradient in chunks too, and
    `quip-schedule` then frees each chunk before the next begins. Where the loss
    ignores rows of a large head, the others move to the front, and grouped
    products compute only as many as the device counts. A vocabulary that is no
    multiple of 8 is first padded. With
    `chunk-bytes=1600` and bf16,

        %logits = quip.matmul %x, %w ... -> tensor<10x100xbf16>
        ...
        %losses = quip.cross_entropy %wide, %labels ... -> tensor<10xf32>

    becomes

        %logits0 = quip.matmul %x0, %w ... -> tensor<8x100xbf16>
        ...
        %losses0 = quip.cross_entropy %wide0, %labels0 ... -> tensor<8xf32>
        %logits1 = quip.matmul %x1, %w ... -> tensor<2x100xbf16>
        ...
        %losses1 = quip.cross_entropy %wide1, %labels1 ... -> tensor<2xf32>
        %losses = quip.concat ...
  }];
  let options = [Option<"chunkBytes", "chunk-bytes", "int64_t", "0", "The most bytes of logits in a chunk">];
}

def ChunkRowsPass : ModulePass<"quip-chunk-rows"> {
  let summary = "Computes the wide middle of an MLP a few rows at a time";
  let description = [{
    Where products widen each row, and others narrow it again after work that goes
    row by row, the whole stretch is split by rows. As with `quip-chunk-head`, the
    backward pass then goes chunk by chunk too, and so does recomputation. With
    `chunk-bytes=65536` and bf16,

        %wide = quip.matmul %x, %up ... -> tensor<1024x64xbf16>
        %gated = quip.tanh %wide
        %y = quip.matmul %gated, %down ... -> tensor<1024x16xbf16>

    becomes

        %wide0 = quip.matmul %x0, %up ... -> tensor<512x64xbf16>
        %gated0 = quip.tanh %wide0
        %y0 = quip.matmul %gated0, %down ... -> tensor<512x16xbf16>
        ...
        %y = quip.concat %y0, %y1 dim 0
  }];
  let options = [Option<"chunkBytes", "chunk-bytes", "int64_t", "0", "The most bytes of a wide value in a chunk">];
}

def DecomposePass : FunctionPass<"quip-decompose"> {
  let summary = "Rewrites composite ops as primitives";
  let description = [{
    Softmax, normalization, cross entropy and the like stay whole until they are
    differentiated, because their own VJP rules are cheaper and more stable. After
    that, fusion and code generation need to know only the primitives.

        %y = quip.softmax %x : tensor<2x3xf32>

    becomes, with its broadcasts left out,

        %max = quip.reduce max %x [1]
        %shifted = quip.sub %x, %max
        %exp = quip.exp %shifted
        %sum = quip.reduce sum %exp [1]
        %inverse = quip.div %one, %sum
        %y = quip.mul %exp, %inverse
  }];
}

def HoistInvariantsPass : ModulePass<"quip-hoist-invariants"> {
  let summary = "Moves work that depends only on frozen tensors to the refresh program";
  let description = [{
    This is loop-invariant code motion, where the loop is the training run. A
    hoisted value takes memory for good, so only costly ones move, such as rotary
    tables, and casts of weights that a GEMM reads. Collectives never move.
    Quantized weights are kept decoded as far as `decoded-bytes` allows.

        func.func @train() ... {
          %angles = quip.read @angles
          %table = quip.cos %angles

    becomes, if `@angles` is frozen,

        quip.program "refresh" [@compute_invariants]
        func.func @train() ... {
          %table = quip.read @invariant1.internal
          ...
        func.func @compute_invariants() {
          %angles = quip.read @angles
          %table = quip.cos %angles
          quip.write @invariant1.internal, %table
  }];
  let options = [Option<"decodedBytes", "decoded-bytes", "int64_t", "0",
                        "The most bytes of decoded weights to keep">];
}

//===----------------------------------------------------------------------===//
// lib/Products
//===----------------------------------------------------------------------===//

def MergeProductsPass : ModulePass<"quip-merge-products"> {
  let summary = "Joins small trainable layers that share an input, and their weights";
  let description = [{
    This is horizontal fusion of GEMMs, as for query, key and value. The weights
    become one parameter, so nothing is concatenated at run time, and the backward
    GEMMs merge too. They must be in one optimizer group, and training must use each
    once.

        quip.state @query parameter : tensor<8x8xf32>
        quip.state @key parameter : tensor<8x8xf32>
        ...
        %q = quip.matmul %x, %queryTransposed
        %k = quip.matmul %x, %keyTransposed

    becomes

        quip.state @query parameter {member_names = ["query", "key"], ...} : tensor<16x8xf32>
        ...
        %both = quip.matmul %x, %transposed ... -> tensor<8x16xf32>
        %q = quip.slice %both dim 1 from 0 step 1
        %k = quip.slice %both dim 1 from 8 step 1
  }];
}

def ChainProductsPass : FunctionPass<"quip-chain-products"> {
  let summary = "Lets each product of a sum add to the one before";
  let description = [{
    A GEMM adds to an existing matrix at little cost (BLAS's beta = 1). So a sum of
    GEMMs, such as a layer and its LoRA adapter, needs no kernel for the addition
    and only one buffer. Small GEMMs of like depth are left to run side by side.

        %base = quip.matmul %x, %w
        %adapter = quip.matmul %u, %b
        %y = quip.add %base, %adapter

    becomes

        %adapter = quip.matmul %u, %b
        %y = quip.matmul %x, %w plus %adapter
  }];
}

def ChooseFp8Pass : ModulePass<"quip-choose-fp8"> {
  let summary = "Marks the operands of the products that will run in FP8";
  let description = [{
    For the precision fp8, these are the bf16 products with a large weight, other
    than heads, routers and the factors of adapters. The marks outlast autodiff, so
    each backward product has one too. It lists the weights for the plan.

        %t = quip.transpose %w [1, 0]
        %y = quip.matmul %x, %t

    becomes

        %x8 = quip.fp8_operand %x
        %w8 = quip.fp8_operand weight %w
        %t = quip.transpose %w8 [1, 0]
        %y = quip.matmul %x8, %t
  }];
}

def LowerFp8Pass : ModulePass<"quip-lower-fp8"> {
  let summary = "Gives each product with a marked operand 8-bit operands and scales";
  let description = [{
    Each row of an operand is divided by a scale and rounded to e4m3, once
    for all its products. These are ordinary ops, which fuse with the operand's
    producer. A product that sums over the rows reads a transposed copy, into which
    the rows' scales are folded. Quantized weights are decoded straight to 8 bits.

        %y = quip.matmul %marked_x, %transposed_marked_w

    becomes

        %largest = quip.reduce max %absolute_x [1]
        ...
        %x8 = quip.convert %x_over_scales
        %y = quip.scaled_matmul %x8, %w8 lhs_scales %x_scales rhs_scales %w_scales
  }];
}

def LowerFixedPointPass : ModulePass<"quip-lower-fixed-point"> {
  let summary = "Multiplies transformed rows with lattice weights in whole numbers";
  let description = [{
    On sm_90, a large bf16 product with E8P12 weights takes less energy, and so less
    time, on the integer tensor cores. Each row becomes 14-bit multiples of a step,
    in two bytes, and the weights are decoded to the numbers of their levels. The
    sums are exact. No other GPU has the kernel, so the pass runs only for an
    artifact without PTX.

        %y = quip.matmul %transformed, %decoded

    becomes

        %counted = quip.add %transformed_over_step, %offset
        %high = quip.byte 1 of %counted
        %low = quip.byte 0 of %counted
        %levels = quip.decode_fp8 "e8p12" [] (%codes) over %scale {offset = 2.75}
        %y = quip.fixed_matmul %high : %low, %levels plus %columns times %step plus %rows
  }];
}

//===----------------------------------------------------------------------===//
// lib/Fusion
//===----------------------------------------------------------------------===//

def FuseAttentionPass : ModulePass<"quip-fuse-attention"> {
  let summary = "Forms each attention's region of mask and score changes";
  let description = [{
    Where a model spells attention out as two GEMMs and a softmax, the elementwise
    ops on the scores become the region of one `quip.attention`, if some provider
    can run that. In every attention, the ops that compute a mask or a bias from
    vectors move into the region too. A causal mask or a window becomes an
    attribute, and keys and values that were repeated for grouped queries are taken
    as they were.

        %0 = quip.matmul %q, %transposed_k
        %1 = quip.mul %0, %eighth
        %2 = quip.select %visible, %1, %minus_infinity
        %3 = quip.softmax %2
        %4 = quip.matmul %3, %v

    becomes

        %4 = quip.attention %q, %k, %v with %visible {scale = 0.125} ... {
        ^bb0(%score: tensor<f32>, %sees: tensor<i1>):
          %hidden = quip.constant dense<0xFF800000> : tensor<f32>
          %changed = quip.select %sees, %score, %hidden
          quip.yield %changed
        }
  }];
}

def SplitReductionsPass : FunctionPass<"quip-split-reductions"> {
  let summary = "Splits long reductions in two, so that they fill the device";
  let description = [{
    A reduction with few results keeps only a few thread blocks busy. Blocks cannot
    wait for each other, and atomics would make sums differ from run to run, so one
    kernel reduces many pieces and a second reduces their results. A Hadamard
    transform of a row that is too long for one block is split too.

        %sum = quip.reduce sum %x [1] : tensor<2x20000xf32> -> tensor<2x1xf32>

    becomes

        %pieces = quip.reshape %x : tensor<2x20000xf32> -> tensor<2x2x10000x1xf32>
        %partial = quip.reduce sum %pieces [2] ... -> tensor<2x2x1x1xf32>
        %total = quip.reduce sum %partial [1] ... -> tensor<2x1x1x1xf32>
        %sum = quip.reshape %total ... -> tensor<2x1xf32>
  }];
}

def ChooseRootsPass : FunctionPass<"quip-choose-roots"> {
  let summary = "Marks the values that are computed once instead of at each use";
  let description = [{
    A root is a value that may be materialized in memory. Every other op is inlined
    into each kernel that uses it. Reads, reductions, scatters and library ops are
    always roots. This pass adds what is written to a state or passed to a library
    op, and what would cost more to repeat than to store. It inserts a `quip.copy`
    where an op cannot take a view, or would overwrite a value that is still needed.

        %a = quip.neg %x
        %b = quip.exp %a
        %y = quip.matmul %b, %x

    becomes

        %a = quip.neg %x
        %b = quip.exp %a {quip.root}
        %y = quip.matmul %b, %x
  }];
}

def SchedulePass : ModulePass<"quip-schedule"> {
  let summary = "Orders the roots so that values die early";
  let description = [{
    The order of the roots (see `quip-choose-roots`) decides the peak memory. The
    backward pass keeps its order, and each forward root runs only when the backward
    pass needs it. A branch of the model, such as one chunk of the logits, is then
    computed, used and freed before the next begins. In a pipeline this holds within
    each phase. With `%gradB` and `%gradA` as the backward pass,

        %a = quip.matmul %sin, %w
        %b = quip.matmul %cos, %w
        ...
        %gradB = quip.exp %b {quip.root}
        %gradA = quip.exp %a {quip.root}

    becomes

        %b = quip.matmul %cos, %w
        ...
        %gradB = quip.exp %b {quip.root}
        %a = quip.matmul %sin, %w
        ...
        %gradA = quip.exp %a {quip.root}
  }];
}

def RematerializePass : ModulePass<"quip-rematerialize"> {
  let summary = "Computes roots again instead of keeping them, the cheapest first";
  let description = [{
    This is activation checkpointing, chosen value by value. While the live
    temporaries exceed `live-bytes`, it drops a value that is only waiting for a
    later use, and computes it again just before that. It stops when nothing lowers
    the peak, and never repeats a collective.

        %h = quip.tanh %x {quip.root}
        %y = quip.matmul %h, %w
        ...
        %late = quip.mul %h, %gradient {quip.root}

    becomes

        %h = quip.tanh %x {quip.root}
        %y = quip.matmul %h, %w
        ...
        %again = quip.tanh %x {quip.recomputed = ..., quip.root}
        %late = quip.mul %again, %gradient {quip.root}
  }];
  let options = [Option<"liveBytes", "live-bytes", "int64_t", "0", "The most bytes of temporaries to keep at once">,
                 Option<"fusesChains", "fuses-chains", "bool", "false",
                        "Compute a forgotten residual sum for each of its readers">,
                 Option<"hostBytes", "host-bytes", "int64_t", "0",
                        "The most bytes to leave for `qexec-park-buffers` instead">];
}

def FusePass : FunctionPass<"quip-fuse"> {
  let summary = "Puts all work but library calls into fusions";
  let description = [{
    Each fusion becomes one generated kernel. A root (see `quip-choose-roots`) joins
    its producers, or roots that read the same input, if nothing must run between
    them and each value is read by the thread that computed it. The other ops are
    cloned into every fusion that needs them.

        %a = quip.neg %x : tensor<4x4xf32>
        %b = quip.exp %a {quip.root} : tensor<4x4xf32>

    becomes

        %b = quip.fusion(%x) rows 1 columns 16 chunk 1 [element] ... {
        ^bb0(%input: tensor<4x4xf32>):
          %0 = quip.neg %input
          %1 = quip.exp %0
          quip.yield %1
        }
  }];
}

def FuseEpiloguesPass : ModulePass<"qexec-fuse-epilogues"> {
  let summary = "Moves the commands that can run inside a call's kernel into its epilogue";
  let description = [{
    An epilogue holds the commands right behind a call that go on with its result:
    calls that add to it in place, and then at most one launch that reads it. It
    grows while some provider can run all of it as one kernel, and while no step
    writes memory that a call still reads. The calls share one workspace. This runs
    before packing, so that the steps' buffers stay apart. `qexec-select-kernels`
    later offers the fused and the unfused form.

        qexec.call ins(%x, %w) outs(%y) ... { quip.matmul ... }
        qexec.call ins(%u, %b, %y) outs(%y) ... { quip.matmul ... plus ... }
        qexec.launch @activation ins(%y) outs(%z)

    becomes, for large 16-bit GEMMs on an H100,

        qexec.call ins(%x, %w) outs(%y) ... { quip.matmul ... } epilogue {
          qexec.call ins(%u, %b, %y) outs(%y) ... { quip.matmul ... plus ... }
          qexec.launch @activation ins(%y) outs(%z)
        }
  }];
}

//===----------------------------------------------------------------------===//
// lib/Lowering
//===----------------------------------------------------------------------===//

def LayOutStatePass : ModulePass<"quip-lay-out-state"> {
  let summary = "Gives each state its segment and offset";
  let description = [{
    A segment is one allocation at run time. A state's role selects it: 0 holds the
    weights, gradients and optimizer state, 1 derived tensors, 2 the inputs, and 3
    what a step reports. 4 and 5 are the arenas of `qexec-pack-buffers`. From 6 on,
    each frozen tensor or module buffer that is used has its own, so that PyTorch's
    memory can serve. The parts of a slab lie within it.

        quip.state @skipped skipped : tensor<i1>
        quip.state @loss loss : tensor<f64>
        quip.state @base frozen : tensor<3xf32>

    becomes

        quip.state @skipped skipped {offset = 0 : si64, segment = 3 : si64} : tensor<i1>
        quip.state @loss loss {offset = 8 : si64, segment = 3 : si64} : tensor<f64>
        quip.state @base frozen {offset = 0 : si64, segment = 6 : si64} : tensor<3xf32>
  }];
}

def ConvertQuipToExecPass : ModulePass<"convert-quip-to-qexec"> {
  let summary = "Turns tensors into buffers, fusions into kernels, and ops into commands";
  let description = [{
    This is bufferization. A result goes straight into the state that it is written
    to, or over an operand that dies there, where that is safe. Otherwise it gets a
    temporary, which has no address yet. Views become strides, equal fusions share
    one kernel, library ops become calls with a workspace, and collectives work in
    place, on a state in buckets of 32 MiB.

        %x = quip.read @x : tensor<4x4xf32>
        %h = quip.fusion(%x) ... { quip.exp ... }
        %y = quip.matmul %h, %x
        quip.write @y, %y

    becomes, with the views of the buffers left out,

        %x = qexec.buffer 64 in 2 at 256
        %h = qexec.buffer 64
        qexec.launch @pointwise0_1x16 ins(%x) outs(%h)
        %y = qexec.buffer 64 in 1 at 0
        %space = qexec.buffer 4096
        qexec.call ins(%h, %x) outs(%y) workspace(%space) { quip.matmul ... }
        ...
        qexec.kernel @pointwise0_1x16 rows 1 columns 16 chunk 1 { math.exp ... }
  }];
  let dependentDialects = ["::quipc::qexec::ExecDialect", "::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect"];
}

def ExpandProgramsPass : ModulePass<"qexec-expand-programs"> {
  let summary = "Replaces functions by one flat list of commands per program";
  let description = [{
    A CUDA graph has no calls or loops, so functions are inlined and micro-batches
    unrolled, in a pipeline in the order of `quip.schedule`. Each micro-batch sees
    its own copy of the inputs. All-reduces, and a stage's next receive, move up to
    overlap with the backward pass. With 2 micro-batches,

        func.func @train() attributes {quip.per_micro_batch} {
          %input = qexec.buffer 12 in 2 at 256 per_micro_batch
          ...
        quip.program "step" [@train, @update]

    becomes

        func.func @step() ... {
          %input0 = qexec.buffer 12 in 2 at 256
          ...
          %input1 = qexec.buffer 12 in 2 at 268
          ... the commands of @update
  }];
}

//===----------------------------------------------------------------------===//
// lib/Providers
//===----------------------------------------------------------------------===//

def SelectKernelsPass : ModulePass<"qexec-select-kernels"> {
  let summary = "Replaces each call by the ways to run it that the target's providers offer";
  let description = [{
    Providers (lib/Providers) are asked in the target's order of preference, once
    addresses and so alignments are known. Each offers a library call, or launches
    of its own kernels, for the call and perhaps some of its epilogue. The steps
    that an offer leaves out follow it in its alternative. A call that only a
    library runs just gets that provider's name.

    A `timed` choice is autotuned by the runtime. A deterministic target has none,
    because the winner, and so the rounding, may differ from run to run.

        qexec.call ... { quip.matmul ... } epilogue { qexec.launch @activation ... }

    becomes, on an H100,

        qexec.choice timed {
          qexec.call "blas" ... { quip.matmul ... }
          qexec.launch @activation ...
        }, {
          qexec.launch @quipc_products ... {arguments = #qexec.arguments<...>, ...}
          qexec.launch @activation ...
        }, {
          qexec.launch @joined_activation ... {arguments = #qexec.arguments<...>, ...}
        }
  }];
}

//===----------------------------------------------------------------------===//
// lib/Memory
//===----------------------------------------------------------------------===//

def PlaceOnHostPass : ModulePass<"quip-place-on-host"> {
  let summary = "Chooses the states that lie in the host's memory";
  let description = [{
    Each option asks for at least that many bytes of one kind, as far as they fit in
    `host-bytes`. An idle tensor is a frozen one that a step never reads, or only
    gathers from, as from an embedding. Kernels reach those, and the optimizer's
    state, over the link. Other frozen tensors are `staged`, as is always a weight
    that training reads only in FP8. With `idle-bytes=1` and `frozen-bytes=1`,

        quip.state @embedding frozen : tensor<1000x8xf32>
        quip.state @weight frozen : tensor<8x8xf32>

    becomes

        quip.state @embedding frozen {on_host} : tensor<1000x8xf32>
        quip.state @weight frozen {on_host, staged} : tensor<8x8xf32>
  }];
  let options = [Option<"idleBytes", "idle-bytes", "int64_t", "0", "Of idle tensors">,
                 Option<"optimizerBytes", "optimizer-bytes", "int64_t", "0", "Of moments and master weights">,
                 Option<"frozenBytes", "frozen-bytes", "int64_t", "0", "Of other frozen tensors">,
                 Option<"hostBytes", "host-bytes", "int64_t", "INT64_MAX", "The most bytes of all kinds">];
}

def ParkBuffersPass : ModulePass<"qexec-park-buffers"> {
  let summary = "Has temporaries wait on the host, and fetches staged tensors from there";
  let description = [{
    While more than `live-bytes` are live, the temporary that is needed last is
    parked. Its copies start as early as the link's speed calls for and the memory
    allows, so that they run beside the kernels. Temporaries are parked only in a
    module that `quip.parks`.

        qexec.launch @forward outs(%saved)
        ...
        qexec.launch @backward ins(%saved) outs(%gradient)

    becomes

        qexec.launch @forward outs(%saved)
        %parked = qexec.buffer 1024 on host
        qexec.host_copy %saved to %parked
        ...
        qexec.host_copy %parked to %fetched
        qexec.launch @backward ins(%fetched) outs(%gradient)
  }];
  let options = [Option<"liveBytes", "live-bytes", "int64_t", "0", "The most bytes of temporaries on the device">,
                 Option<"hostBytes", "host-bytes", "int64_t", "INT64_MAX", "The most bytes of them on the host">];
}

def PackBuffersPass : ModulePass<"qexec-pack-buffers"> {
  let summary = "Places all programs' temporaries in one arena";
  let description = [{
    This is static memory planning. A temporary lives from the first command that
    touches it to the last, and those whose lifetimes do not meet may share bytes.
    Where the arena has room, independent commands get different bytes, so that they
    can run side by side. A temporary that dies before a gradient is first written
    may borrow that gradient's memory. Buffers `on host` have an arena of their own.

        %a = qexec.buffer 1000
        %b = qexec.buffer 1
        %c = qexec.buffer 1024
        ...
        qexec.launch @copy ins(%a) outs(%b)
        qexec.launch @copy ins(%b) outs(%c)

    becomes, in a module with `qexec.arena_bytes = 1280`,

        %a = qexec.buffer 1000 in 4 at 0
        %b = qexec.buffer 1 in 4 at 1024
        %c = qexec.buffer 1024 in 4 at 0
  }];
  let options = [Option<"borrowAbove", "borrow-above", "int64_t", "0",
                        "Temporaries use the gradients' memory only if their peak has more bytes than this">];
}

def OrderHazardsPass : FunctionPass<"qexec-order-hazards"> {
  let summary = "Adds the fewest edges that order all conflicting commands";
  let description = [{
    The edges become those of the CUDA graph. A command waits for the last writer of
    each byte that it touches, and for the readers of each byte that it writes, so
    data flow and the reuse of memory are treated alike. Edges that others imply are
    left out. Sends, receives and collectives also form one chain.

        %0 = qexec.launch @fill outs(%a)
        %1 = qexec.launch @copy ins(%a) outs(%b)
        %2 = qexec.launch @copy ins(%a) outs(%c)
        %3 = qexec.launch @fill outs(%a)

    becomes

        %0 = qexec.launch @fill outs(%a)
        %1 = qexec.launch @copy ins(%a) outs(%b) after(%0)
        %2 = qexec.launch @copy ins(%a) outs(%c) after(%0)
        %3 = qexec.launch @fill outs(%a) after(%2, %1)
  }];
}

def VerifyRacesPass : FunctionPass<"qexec-verify-races"> {
  let summary = "Proves that the edges order every two commands that conflict";
  let description = [{
    This checks `qexec-pack-buffers` and `qexec-order-hazards` by another method: it
    goes through the addresses, and searches the graph for a path between any two
    commands that touch one, if either writes. It also checks that temporaries which
    share bytes are never live together. A choice counts as touching all that any of
    its alternatives does. It changes nothing.

        %0 = qexec.launch @fill outs(%a)
        %1 = qexec.launch @copy ins(%a) outs(%b)

    lacks `after(%0)`, and gives

        error: 'qexec.launch' op races with an earlier command
  }];
}

#endif // QUIPC_PASSES_TD
