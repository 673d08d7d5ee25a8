// All ranks must run the same collectives, so none is hoisted or recomputed. A local op in its place is.
// RUN: quipc-opt %s --quip-hoist-invariants | FileCheck %s --check-prefix=STAYS
// RUN: quipc-opt %s --quip-rematerialize=live-bytes=0 | FileCheck %s --check-prefix=STAYS
// RUN: sed 's/all_reduce sum/exp/' %s > %t
// RUN: quipc-opt %t --quip-hoist-invariants | FileCheck %s --check-prefix=HOISTED
// RUN: quipc-opt %t --quip-rematerialize=live-bytes=0 | FileCheck %s --check-prefix=RECOMPUTED

// STAYS: func.func @train
// STAYS-NOT: func.func
// STAYS: quip.all_reduce
// STAYS-NOT: quip.all_reduce

// HOISTED: func.func @compute_invariants
// HOISTED: quip.exp

// RECOMPUTED: quip.exp {{.*}}quip.recomputed

!t = tensor<1024x1024xf32>
quip.state @base frozen : !t
quip.state @w parameter : !t
quip.state @gradient gradient : !t
quip.state @loss loss : tensor<1x1xf32>
quip.program "refresh" []

func.func @train() attributes {quip.per_micro_batch} {
  %base = quip.read @base : !t
  %w = quip.read @w : !t
  %kept = quip.all_reduce sum %base {quip.root} : !t
  %costly = quip.matmul %kept, %w : (!t, !t) -> !t
  %a = quip.matmul %costly, %w : (!t, !t) -> !t
  %b = quip.matmul %a, %w : (!t, !t) -> !t
  %loss = quip.reduce sum %b [0, 1] : !t -> tensor<1x1xf32>
  quip.write @loss, %loss : tensor<1x1xf32>
  %spread = quip.broadcast %loss : tensor<1x1xf32> -> !t
  %scaled = quip.mul %kept, %spread {quip.root} : !t
  %gradient = quip.matmul %scaled, %costly : (!t, !t) -> !t
  quip.write @gradient, %gradient : !t
  return
}
