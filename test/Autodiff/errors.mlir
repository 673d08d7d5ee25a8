// RUN: quipc-opt %s --split-input-file --verify-diagnostics --quip-differentiate=allow-unused

// expected-error @unknown {{the loss depends on no trainable tensor, so there is nothing to train}}
quip.state @w parameter : tensor<f32>
quip.state @x input : tensor<f32>
quip.state @loss loss : tensor<f32>
func.func @train() attributes {quip.per_micro_batch} {
  %x = quip.read @x : tensor<f32>
  quip.write @loss, %x : tensor<f32>
  return
}

// -----

quip.state @w parameter : tensor<f32>
quip.state @loss loss : tensor<f32>
func.func @train() attributes {quip.per_micro_batch} {
  %w = quip.read @w : tensor<f32>
  // expected-error @below {{the loss needs the derivative of quip.copy, which has none}}
  %needed = quip.copy %w : tensor<f32>
  %unneeded = quip.copy %w : tensor<f32>
  quip.write @loss, %needed : tensor<f32>
  return
}

// -----

!heads = tensor<1x4x2x8xbf16>
quip.state @q parameter : !heads
quip.state @loss loss : tensor<1x2x4xf32>
func.func @train() attributes {quip.per_micro_batch} {
  %q = quip.read @q : !heads
  // expected-error @below {{the loss needs the derivative of quip.fused_attention, which has none}}
  %output, %stats = quip.fused_attention %q, %q, %q {dropout = 0.0, scale = 1.0}
      : (!heads, !heads, !heads) -> (!heads, tensor<1x2x4xf32>)
  quip.write @loss, %stats : tensor<1x2x4xf32>
  return
}
