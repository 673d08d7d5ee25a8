// What the host passes to PlainAttention.cu.

#ifndef QUIPC_RUNTIME_CUDA_PLAINATTENTIONARGUMENTS_H
#define QUIPC_RUNTIME_CUDA_PLAINATTENTIONARGUMENTS_H

namespace quipc::plain_attention {

/// A warp takes one row of one head, and holds it in its registers.
constexpr int lanes = 32, rowsPerBlock = 4, largestHead = 256;

/// A 16-bit [batch, length, heads, size] tensor. Strides count elements.
struct Heads {
  unsigned short *data;
  long long batchStride, rowStride, headStride;
  int size;
};

/// As the artifact's Attention describes. What is absent is null.
struct Arguments {
  Heads query, key, value, output, gradOutput, gradQuery, gradKey, gradValue;
  const unsigned short *bias;
  const unsigned long long *seed;
  float *stats;
  long long batches, heads, keyHeads, queries, keys, biasBatches, biasHeads;
  float scale, dropout;
  bool causal, isBf16;
};

} // namespace quipc::plain_attention

#endif // QUIPC_RUNTIME_CUDA_PLAINATTENTIONARGUMENTS_H
