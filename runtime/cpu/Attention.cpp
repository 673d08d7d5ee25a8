// Attention in f32, one head and one block of queries at a time.

#include "cpu/Attention.h"

#include "cpu/Matrix.h"
#include "cpu/Parallel.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

namespace quipc::runtime::cpu {
namespace {

/// Bounds the scores held at once, and lets causal attention skip later keys.
constexpr int64_t blockQueries = 64;

/// SplitMix64's output for a key and a counter.
uint64_t randomBits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

struct Workspace {
  Scratch query, key, value, scores, result;
  Scratch gradOutput, gradScores, gradKey, gradValue;
};

Workspace &threadWorkspace() {
  thread_local Workspace workspace;
  return workspace;
}

/// Consecutive queries of one head, and how many keys the last of them sees.
struct Block {
  int64_t batch, head, first, queries, keys;
};

class Attention {
public:
  Attention(const Image &image, const fb::AttentionT &op)
      : image(image), op(op), batches(op.query->shape[0]),
        queries(op.query->shape[1]), heads(op.query->shape[2]),
        keys(op.key->shape[1]), keyHeads(op.key->shape[2]) {
    if (op.seed) {
      std::memcpy(&dropoutKey, image.address(*op.seed), sizeof dropoutKey);
      dropoutKey = randomBits(dropoutKey, 0);
    }
  }

  void run() const {
    if (op.grad_output)
      parallelFor(batches * keyHeads, [&](int64_t task) {
        backward(task / keyHeads, task % keyHeads);
      });
    else
      parallelFor(batches * heads,
                  [&](int64_t task) { forward(task / heads, task % heads); });
  }

private:
  /// The [length, size] matrix of one head.
  Matrix headOf(const fb::ViewT &view, int64_t batch, int64_t head) const {
    int64_t offset = batch * view.strides[0] + head * view.strides[2];
    return {image.address(view) + offset * fb::elementBytes(view.dtype),
            view.dtype, view.shape[1], view.shape[3], view.strides[1]};
  }

  Matrix rowsOf(const fb::ViewT &view, const Block &block) const {
    return headOf(view, block.batch, block.head)
        .sliceRows(block.first, block.queries);
  }

  Matrix biasOf(const Block &block) const {
    const fb::ViewT &bias = *op.bias;
    int64_t plane = block.batch % bias.shape[0] * bias.shape[1] +
                    block.head % bias.shape[1];
    Matrix planes{image.address(bias), bias.dtype, 0, block.keys, keys};
    return planes.sliceRows(plane * queries + block.first, block.queries);
  }

  Block blockAt(int64_t batch, int64_t head, int64_t first) const {
    int64_t count = std::min(blockQueries, queries - first);
    return {batch, head, first, count, visibleKeys(first + count - 1)};
  }

  int64_t visibleKeys(int64_t query) const {
    return op.causal ? std::min(query + 1, keys) : keys;
  }

  /// A row's position in [batch, heads, queries].
  int64_t rowIndex(const Block &block, int64_t row) const {
    return (block.batch * heads + block.head) * queries + block.first + row;
  }

  float &logSumExp(const Block &block, int64_t row) const {
    return reinterpret_cast<float *>(
        image.address(*op.stats))[rowIndex(block, row)];
  }

  /// The part of a row that its query sees. Zeroes the rest.
  std::span<float> visibleRow(const Matrix &scores, const Block &block,
                              int64_t row) const {
    auto *begin = scores.row<float>(row);
    float *end = begin + visibleKeys(block.first + row);
    std::fill(end, begin + block.keys, 0.0F);
    return {begin, end};
  }

  void applyDropout(std::span<float> values, const Block &block,
                    int64_t row) const {
    if (op.dropout == 0)
      return;
    auto threshold = static_cast<uint64_t>(std::ldexp(op.dropout, 64));
    float keptScale = 1 / (1 - op.dropout);
    uint64_t counter = rowIndex(block, row) * keys;
    for (float &value : values)
      value *= randomBits(dropoutKey, counter++) < threshold ? 0 : keptScale;
  }

  Matrix computeScores(const Block &block, const Matrix &query,
                       const Matrix &key) const {
    Scratch &scratch = threadWorkspace().scores;
    Matrix scores = op.bias ? scratch.widen(biasOf(block))
                            : scratch.take(block.queries, block.keys);
    multiply(query, key.sliceRows(0, block.keys).transposed(), scores, op.scale,
             op.bias ? 1 : 0);
    return scores;
  }

  void forward(int64_t batch, int64_t head) const {
    Workspace &work = threadWorkspace();
    int64_t keyHead = head / (heads / keyHeads);
    Matrix key = work.key.widen(headOf(*op.key, batch, keyHead));
    Matrix value = work.value.widen(headOf(*op.value, batch, keyHead));
    for (int64_t first = 0; first < queries; first += blockQueries) {
      Block block = blockAt(batch, head, first);
      Matrix scores =
          computeScores(block, work.query.widen(rowsOf(*op.query, block)), key);
      for (int64_t row = 0; row < block.queries; ++row) {
        std::span<float> weights = visibleRow(scores, block, row);
        float largest = std::ranges::max(weights);
        double sum = 0;
        for (float &weight : weights) {
          weight = std::exp(weight - largest);
          sum += weight;
        }
        logSumExp(block, row) = static_cast<float>(largest + std::log(sum));
        auto inverse = static_cast<float>(1 / sum);
        for (float &weight : weights)
          weight *= inverse;
        applyDropout(weights, block, row);
      }
      Matrix output = work.result.take(block.queries, value.columns);
      multiply(scores, value.sliceRows(0, block.keys), output);
      copy(output, rowsOf(*op.output, block));
    }
  }

  /// Turns a row's scores into its dropped-out weights, and the gradient of
  /// those into the gradient of the scores.
  void differentiateRow(const Matrix &scores, const Matrix &gradScores,
                        const Block &block, int64_t row) const {
    std::span<float> weights = visibleRow(scores, block, row);
    std::span<float> grads = visibleRow(gradScores, block, row);
    applyDropout(grads, block, row);
    float shift = logSumExp(block, row);
    double sum = 0, weightedGrads = 0;
    for (size_t key = 0; key < weights.size(); ++key) {
      weights[key] = std::exp(weights[key] - shift);
      sum += weights[key];
      weightedGrads += weights[key] * grads[key];
    }
    // The sum is not 1 where a large score has swallowed part of `shift`.
    auto inverse = static_cast<float>(1 / sum);
    auto meanGrad = static_cast<float>(weightedGrads / sum);
    for (size_t key = 0; key < weights.size(); ++key) {
      weights[key] *= inverse;
      grads[key] = weights[key] * (grads[key] - meanGrad);
    }
    applyDropout(weights, block, row);
  }

  /// One task sums over all the query heads that share a key head.
  void backward(int64_t batch, int64_t keyHead) const {
    Workspace &work = threadWorkspace();
    Matrix key = work.key.widen(headOf(*op.key, batch, keyHead));
    Matrix value = work.value.widen(headOf(*op.value, batch, keyHead));
    Matrix gradKey = work.gradKey.zeros(keys, key.columns);
    Matrix gradValue = work.gradValue.zeros(keys, value.columns);
    int64_t group = heads / keyHeads;
    for (int64_t head = keyHead * group; head < (keyHead + 1) * group; ++head) {
      for (int64_t first = 0; first < queries; first += blockQueries) {
        Block block = blockAt(batch, head, first);
        Matrix query = work.query.widen(rowsOf(*op.query, block));
        Matrix gradOutput =
            work.gradOutput.widen(rowsOf(*op.grad_output, block));
        Matrix scores = computeScores(block, query, key);
        Matrix gradScores = work.gradScores.take(block.queries, block.keys);
        multiply(gradOutput, value.sliceRows(0, block.keys).transposed(),
                 gradScores);
        for (int64_t row = 0; row < block.queries; ++row)
          differentiateRow(scores, gradScores, block, row);

        multiply(scores.transposed(), gradOutput,
                 gradValue.sliceRows(0, block.keys), 1, 1);
        multiply(gradScores.transposed(), query,
                 gradKey.sliceRows(0, block.keys), op.scale, 1);
        Matrix gradQuery = work.result.take(block.queries, key.columns);
        multiply(gradScores, key.sliceRows(0, block.keys), gradQuery, op.scale);
        copy(gradQuery, rowsOf(*op.grad_query, block));
      }
    }
    copy(gradKey, headOf(*op.grad_key, batch, keyHead));
    copy(gradValue, headOf(*op.grad_value, batch, keyHead));
  }

  const Image &image;
  const fb::AttentionT &op;
  int64_t batches, queries, heads, keys, keyHeads;
  uint64_t dropoutKey = 0;
};

} // namespace

void runAttention(const Image &image, const fb::AttentionT &attention) {
  Attention(image, attention).run();
}

} // namespace quipc::runtime::cpu
