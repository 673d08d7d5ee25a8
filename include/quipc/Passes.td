#ifndef QUIPC_PASSES_TD
#define QUIPC_PASSES_TD

include "mlir/Pass/PassBase.td"

// lib/Pipeline/Pipeline.cpp has the order.

class ModulePass<string flag> : Pass<flag, "::mlir::ModuleOp">;
class FunctionPass<string flag> : Pass<flag, "::mlir::func::FuncOp">;

//===----------------------------------------------------------------------===//
// lib/Training
//===----------------------------------------------------------------------===//

def DeclareProgramsPass : ModulePass<"quip-declare-programs"> {
  let summary = "Declares the entry points, and stages writes to module buffers";
  let options = [Option<"verification", "verification", "bool", "false",
                        "Add a copy of the training function without dropout">];
}

def LowerIndexChecksPass : ModulePass<"quip-lower-index-checks"> {
  let summary = "Turns index checks into faults that a run reports";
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
}

def AddOptimizerPass : ModulePass<"quip-add-optimizer"> {
  let summary = "Lays parameters side by side, and adds the update to the step";
  let options = [
    Option<"clipGradNorm", "clip-grad-norm", "double", "0", "The largest gradient norm; 0 for none">,
    Option<"skipNonfinite", "skip-nonfinite", "bool", "true",
           "Skip a step whose loss or gradients are not finite">
  ];
}

def LowerAccumulationPass : ModulePass<"quip-lower-accumulation"> {
  let summary = "Turns writes that combine micro-batches into a reset and updates";
}

def ScaleLossPass : ModulePass<"quip-scale-loss"> {
  let summary = "Multiplies the loss's gradient by the loss scale, for fp16";
}

//===----------------------------------------------------------------------===//
// lib/Partition
//===----------------------------------------------------------------------===//

def PartitionPass : ModulePass<"quip-partition"> {
  let summary = "Cuts the forward pass into stages, and gives each a device";
  let options = [
    Option<"devices", "devices", "int64_t", "1", "The number of devices">,
    ListOption<"placement", "placement", "std::string", "MODULE=DEVICE, to override the cost model">,
    ListOption<"budgets", "budgets", "int64_t", "The bytes that each device has">
  ];
}

def SplitDevicesPass : ModulePass<"quip-split-devices"> {
  let summary = "Gives each device a module of its own, with channels for transfers";
}

def VerifyLinksPass : ModulePass<"qexec-verify-links"> {
  let summary = "Proves that the devices' programs together cannot deadlock";
}

//===----------------------------------------------------------------------===//
// lib/Autodiff
//===----------------------------------------------------------------------===//

def DifferentiatePass : ModulePass<"quip-differentiate"> {
  let summary = "Adds the backward pass, which writes each parameter's gradient";
  let options = [Option<"allowUnused", "allow-unused", "bool", "false",
                        "Freeze parameters that the loss does not depend on">];
}

//===----------------------------------------------------------------------===//
// lib/Transforms
//===----------------------------------------------------------------------===//

def SimplifyPass : FunctionPass<"quip-simplify"> {
  let summary = "Folds constants and index arithmetic, and removes repeated and dead work";
}

def SelectAttentionPass : ModulePass<"quip-select-attention"> {
  let summary = "Chooses the fused kernel or plain products for each attention";
}

def ChunkHeadPass : ModulePass<"quip-chunk-head"> {
  let summary = "Computes large logits and their loss a few rows at a time";
  let options = [Option<"chunkBytes", "chunk-bytes", "int64_t", "0", "The most bytes of logits in a chunk">];
}

def DecomposePass : FunctionPass<"quip-decompose"> {
  let summary = "Rewrites composite ops as primitives";
}

def HoistInvariantsPass : ModulePass<"quip-hoist-invariants"> {
  let summary = "Moves work that depends only on frozen tensors to the refresh program";
  let options = [Option<"decodedBytes", "decoded-bytes", "int64_t", "0",
                        "The most bytes of decoded weights to keep">];
}

//===----------------------------------------------------------------------===//
// lib/Products
//===----------------------------------------------------------------------===//

def MergeProductsPass : ModulePass<"quip-merge-products"> {
  let summary = "Joins small trainable layers that share an input, and their weights";
}

def ChainProductsPass : FunctionPass<"quip-chain-products"> {
  let summary = "Lets each product of a sum add to the one before";
}

//===----------------------------------------------------------------------===//
// lib/Fusion
//===----------------------------------------------------------------------===//

def SplitReductionsPass : FunctionPass<"quip-split-reductions"> {
  let summary = "Splits long reductions in two, so that they fill the device";
}

def ChooseRootsPass : FunctionPass<"quip-choose-roots"> {
  let summary = "Marks the values that are computed once instead of at each use";
}

def SchedulePass : ModulePass<"quip-schedule"> {
  let summary = "Orders the roots so that values die early";
}

def RematerializePass : ModulePass<"quip-rematerialize"> {
  let summary = "Computes roots again instead of keeping them, the cheapest first";
  let options = [Option<"liveBytes", "live-bytes", "int64_t", "0", "The most bytes of temporaries to keep at once">,
                 Option<"fusesChains", "fuses-chains", "bool", "false",
                        "Compute a forgotten residual sum for each of its readers">];
}

def FusePass : FunctionPass<"quip-fuse"> {
  let summary = "Puts all work but library calls into fusions";
}

def FuseEpiloguesPass : ModulePass<"qexec-fuse-epilogues"> {
  let summary = "Moves the commands that can run inside a call's kernel into its epilogue";
}

//===----------------------------------------------------------------------===//
// lib/Lowering
//===----------------------------------------------------------------------===//

def LayOutStatePass : ModulePass<"quip-lay-out-state"> {
  let summary = "Gives each state its segment and offset";
}

def ConvertQuipToExecPass : ModulePass<"convert-quip-to-qexec"> {
  let summary = "Turns tensors into buffers, fusions into kernels, and ops into commands";
  let dependentDialects = ["::quipc::qexec::ExecDialect", "::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect"];
}

def ExpandProgramsPass : ModulePass<"qexec-expand-programs"> {
  let summary = "Replaces functions by one flat list of commands per program";
}

//===----------------------------------------------------------------------===//
// lib/Providers
//===----------------------------------------------------------------------===//

def SelectKernelsPass : ModulePass<"qexec-select-kernels"> {
  let summary = "Replaces each call by the ways to run it that the target's providers offer";
}

//===----------------------------------------------------------------------===//
// lib/Memory
//===----------------------------------------------------------------------===//

def PackBuffersPass : ModulePass<"qexec-pack-buffers"> {
  let summary = "Places all programs' temporaries in one arena";
  let options = [Option<"borrowAbove", "borrow-above", "int64_t", "0",
                        "Temporaries use the gradients' memory only if their peak has more bytes than this">];
}

def OrderHazardsPass : FunctionPass<"qexec-order-hazards"> {
  let summary = "Adds the fewest edges that order all conflicting commands";
}

def VerifyRacesPass : FunctionPass<"qexec-verify-races"> {
  let summary = "Proves that the edges order every two commands that conflict";
}

#endif // QUIPC_PASSES_TD
