// Four tensors of 4 MiB are live at the peak, two of them only for later.
// RUN: quipc-opt %s --quip-rematerialize=live-bytes=16777216 | FileCheck %s --check-prefix=AMPLE
// RUN: quipc-opt %s --quip-rematerialize=live-bytes=12582912 | FileCheck %s --check-prefix=CHEAP
// RUN: quipc-opt %s --quip-rematerialize=live-bytes=12582912 --quip-fuse | FileCheck %s --check-prefix=FUSED
// RUN: quipc-opt %s --quip-rematerialize=live-bytes=0 | FileCheck %s --check-prefix=NONE

// AMPLE:     quip.recomputed_ops = 0
// AMPLE-NOT: quip.recomputed =

// The activation goes before the product, and comes back just before its use.
// CHEAP:         quip.recomputed_ops = 1
// CHEAP-COUNT-3: quip.matmul
// CHEAP-NEXT:    %[[AGAIN:.*]] = quip.tanh {{.*}}quip.recomputed
// CHEAP:         quip.mul %[[AGAIN]]

// It joins its reader's kernel, not the original's.
// FUSED:         quip.tanh
// FUSED-NEXT:    quip.yield
// FUSED-COUNT-3: quip.matmul
// FUSED:         quip.tanh
// FUSED-NOT:     quip.yield
// FUSED:         quip.mul

// Repeating the product would not lower the peak, so even no room does not ask for it.
// NONE: quip.recomputed_ops = 1

!t = tensor<1024x1024xf32>
quip.state @x input : !t
quip.state @w parameter : !t
quip.state @gradient gradient : !t
quip.state @loss loss : tensor<1x1xf32>

func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : !t
  %w = quip.read @w : !t
  %cheap = quip.tanh %x {quip.root} : !t
  %costly = quip.matmul %cheap, %w : (!t, !t) -> !t
  %a = quip.matmul %costly, %w : (!t, !t) -> !t
  %b = quip.matmul %a, %w : (!t, !t) -> !t
  %loss = quip.reduce sum %b [0, 1] : !t -> tensor<1x1xf32>
  quip.write @loss, %loss : tensor<1x1xf32>
  %spread = quip.broadcast %loss : tensor<1x1xf32> -> !t
  %scaled = quip.mul %cheap, %spread {quip.root} : !t
  %gradient = quip.matmul %scaled, %costly : (!t, !t) -> !t
  quip.write @gradient, %gradient : !t
  return
}
