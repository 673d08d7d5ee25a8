// RUN: quipc-opt %s --split-input-file --verify-diagnostics

func.func @rank(%q: tensor<1x4x2x8xbf16>, %k: tensor<4x2x8xbf16>, %v: tensor<1x4x2x8xbf16>) {
  // expected-error @below {{shapes do not agree}}
  %0 = quip.attention %q, %k, %v {scale = 1.0}
      : (tensor<1x4x2x8xbf16>, tensor<4x2x8xbf16>, tensor<1x4x2x8xbf16>) -> tensor<1x4x2x8xbf16>
  return
}

// -----

func.func @batch(%q: tensor<1x4x2x8xbf16>, %k: tensor<2x4x2x8xbf16>, %v: tensor<2x4x2x8xbf16>) {
  // expected-error @below {{shapes do not agree}}
  %0 = quip.attention %q, %k, %v {scale = 1.0}
      : (tensor<1x4x2x8xbf16>, tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>) -> tensor<1x4x2x8xbf16>
  return
}

// -----

func.func @head_size(%q: tensor<1x4x2x8xbf16>, %k: tensor<1x4x2x16xbf16>, %v: tensor<1x4x2x8xbf16>) {
  // expected-error @below {{shapes do not agree}}
  %0 = quip.attention %q, %k, %v {scale = 1.0}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x16xbf16>, tensor<1x4x2x8xbf16>) -> tensor<1x4x2x8xbf16>
  return
}

// -----

func.func @value_length(%q: tensor<1x4x2x8xbf16>, %k: tensor<1x4x2x8xbf16>, %v: tensor<1x5x2x8xbf16>) {
  // expected-error @below {{shapes do not agree}}
  %0 = quip.attention %q, %k, %v {scale = 1.0}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x5x2x8xbf16>) -> tensor<1x4x2x8xbf16>
  return
}

// -----

func.func @groups(%q: tensor<1x4x2x8xbf16>, %k: tensor<1x4x3x8xbf16>, %v: tensor<1x4x3x8xbf16>) {
  // expected-error @below {{shapes do not agree}}
  %0 = quip.attention %q, %k, %v {scale = 1.0}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x3x8xbf16>, tensor<1x4x3x8xbf16>) -> tensor<1x4x2x8xbf16>
  return
}

// -----

func.func @output(%q: tensor<1x4x2x8xbf16>, %k: tensor<1x4x2x8xbf16>, %v: tensor<1x4x2x8xbf16>) {
  // expected-error @below {{shapes do not agree}}
  %0 = quip.attention %q, %k, %v {scale = 1.0}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>) -> tensor<1x2x4x8xbf16>
  return
}

// -----

func.func @mask(%q: tensor<1x4x2x8xbf16>, %k: tensor<1x4x2x8xbf16>, %v: tensor<1x4x2x8xbf16>, %m: tensor<1x1x4x4xi1>) {
  // expected-error @below {{terms must be [batch, heads, queries, keys]}}
  %0 = quip.attention %q, %k, %v with %m {scale = 1.0}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x1x4x4xi1>) -> tensor<1x4x2x8xbf16>
  return
}

// -----

!heads = tensor<1x4x2x8xbf16>
func.func @term_without_region(%q: !heads, %m: tensor<1x2x4x4xi1>) {
  // expected-error @below {{needs a region of elementwise ops}}
  %0 = quip.attention %q, %q, %q with %m {scale = 1.0} : (!heads, !heads, !heads, tensor<1x2x4x4xi1>) -> !heads
  return
}

// -----

!heads = tensor<1x4x2x8xbf16>
func.func @narrow_score(%q: !heads) {
  // expected-error @below {{needs a region of elementwise ops}}
  %0 = quip.attention %q, %q, %q {scale = 1.0} : (!heads, !heads, !heads) -> !heads {
  ^bb0(%score: tensor<bf16>):
    quip.yield %score : tensor<bf16>
  }
  return
}

// -----

func.func @dropout(%q: tensor<1x4x2x8xbf16>, %k: tensor<1x4x2x8xbf16>, %v: tensor<1x4x2x8xbf16>) {
  // expected-error @below {{must lie between 0 and 1}}
  %0 = quip.attention %q, %k, %v {scale = 1.0, dropout = -0.5}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>) -> tensor<1x4x2x8xbf16>
  return
}

// -----

func.func @term(%q: tensor<1x4x2x8xbf16>, %b: tensor<1x1x2x4xbf16>) {
  // expected-error @below {{terms must be [batch, heads, queries, keys]}}
  %0:2 = quip.fused_attention %q, %q, %q with %b {scale = 1.0, dropout = 0.0}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x1x2x4xbf16>) -> (tensor<1x4x2x8xbf16>, tensor<1x2x4xf32>)
  return
}

// -----

func.func @no_seed(%q: tensor<1x4x2x8xbf16>) {
  // expected-error @below {{needs a seed exactly when it has dropout}}
  %0:2 = quip.fused_attention %q, %q, %q {scale = 1.0, dropout = 0.5}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>) -> (tensor<1x4x2x8xbf16>, tensor<1x2x4xf32>)
  return
}

// -----

func.func @needless_seed(%q: tensor<1x4x2x8xbf16>, %stats: tensor<1x2x4xf32>, %seed: tensor<i64>) {
  // expected-error @below {{needs a seed exactly when it has dropout}}
  %0:3 = quip.fused_attention_backward %q, %q, %q, %q, %stats, %q seed %seed {scale = 1.0, dropout = 0.0}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x2x4xf32>, tensor<1x4x2x8xbf16>, tensor<i64>)
      -> (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>)
  return
}

// -----

func.func @too_few_heads(%q: tensor<1x4x2x8xbf16>, %stats: tensor<1x2x4xf32>) {
  // expected-error @below {{must give three gradients, or all their heads in one}}
  %0 = quip.fused_attention_backward %q, %q, %q, %q, %stats, %q {scale = 1.0, dropout = 0.0}
      : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x2x4xf32>, tensor<1x4x2x8xbf16>)
      -> tensor<1x4x4x8xbf16>
  return
}

// -----

!heads = tensor<1x4x2x8xbf16>
func.func @spans(%q: !heads, %spans: tensor<1x4x4xi32>) {
  // expected-error @below {{spans must be [batch or 1, queries + keys, 4]}}
  %0:2 = quip.fused_attention %q, %q, %q spans %spans {scale = 1.0}
      : (!heads, !heads, !heads, tensor<1x4x4xi32>) -> (!heads, tensor<1x2x4xf32>)
  return
}

// -----

!heads = tensor<1x4x2x8xbf16>
func.func @sink(%q: !heads, %sink: tensor<2xf32>) {
  // expected-error @below {{sink must be [batch, heads, queries]}}
  %0 = quip.attention %q, %q, %q sink %sink {scale = 1.0} : (!heads, !heads, !heads, tensor<2xf32>) -> !heads
  return
}

// -----

!heads = tensor<3x4x2x8xbf16>
func.func @uneven_parts(%q: !heads, %stats: tensor<3x2x4xf32>) {
  // expected-error @below {{must give f32 [parts, heads, queries, keys]}}
  %0 = quip.fused_attention_backward %q, %q, %q, %q, %stats, %q {scale = 1.0, of_term}
      : (!heads, !heads, !heads, !heads, tensor<3x2x4xf32>, !heads) -> tensor<2x2x4x4xf32>
  return
}
