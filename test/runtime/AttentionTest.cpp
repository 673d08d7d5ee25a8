#include "Pipeline.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

namespace quipc::test {
namespace {

using fb::DType;

constexpr int64_t batches = 2, heads = 4;
constexpr float scale = 0.75F;

struct Case {
  const char *name;
  DType dtype = DType::F32;
  int64_t queries = 70, keys = 70, keyHeads = heads, keySize = 8, valueSize = 4;
  bool causal = false;
  /// No bias if there are none.
  int64_t biasBatches = 0, biasHeads = 1;
  double biasOffset = 0;
  float dropout = 0;
  uint32_t gpuArch = 0;
  bool deterministic = false;
};

using Expected = std::map<Shape, double>;

double relativeError(const Array &actual, const Expected &expected) {
  double difference = 0, norm = 0;
  for (const auto &[index, value] : expected) {
    difference += std::pow(actual.get(index) - value, 2);
    norm += value * value;
  }
  return std::sqrt(difference / norm);
}

/// A forward and a backward command, and the same sums written out in f64.
class Problem {
public:
  explicit Problem(const Case &test) : test(test) {
    if (test.biasBatches)
      fillBias();
    setSeed(1);
    calls.artifact.deterministic = test.deterministic;
    addCommand(calls.step(), command());
    addBackward(gradQuery, gradKey, gradValue);
  }

  /// Another backward pass, which only waits for the forward pass. Returns its
  /// gradient of the queries.
  Array addBackwardBeside() {
    Array beside = calls.output(test.dtype, query.shape);
    addBackward(beside, calls.output(test.dtype, key.shape),
                calls.output(test.dtype, value.shape));
    calls.step().commands.back()->after = {0};
    return beside;
  }

  double errorOfQueries(const Array &gradient) const {
    return relativeError(gradient, wantGradQuery);
  }

  void setSeed(int64_t number) const {
    std::memcpy(seed.data, &number, sizeof number);
  }

  /// With one-hot values, the output shows which weights were dropped. Keyed by
  /// [batch, query, head, key].
  std::map<Shape, bool> observeKept() {
    std::vector<std::byte> saved(value.data, value.data + value.bytes);
    std::map<Shape, bool> kept;
    for (int64_t first = 0; first < test.keys; first += test.valueSize) {
      forEachRow(test.keys, test.keyHeads,
                 [&](int64_t b, int64_t k, int64_t h) {
                   for (int64_t d = 0; d < test.valueSize; ++d)
                     value.set({b, k, h, d}, k == first + d);
                 });
      calls.runStep();
      forEachRow(test.queries, heads, [&](int64_t b, int64_t q, int64_t h) {
        for (int64_t d = 0; d < test.valueSize && first + d < test.keys; ++d)
          kept[{b, q, h, first + d}] = output.get({b, q, h, d}) != 0;
      });
    }
    std::ranges::copy(saved, value.data);
    return kept;
  }

  void check() {
    std::map<Shape, bool> kept;
    if (test.dropout != 0)
      kept = observeKept();
    calls.runStep();
    forEachRow(test.queries, heads, [&](int64_t b, int64_t q, int64_t h) {
      addReferenceRow(b, q, h, kept);
    });
    // A 16-bit result is rounded once: at most half a unit in the last place.
    double tolerance = test.dtype == DType::BF16  ? 0x1p-8
                       : test.dtype == DType::F16 ? 0x1p-11
                                                  : 1e-5;
    EXPECT_LE(relativeError(stats, wantStats), 1e-6);
    EXPECT_LE(relativeError(output, wantOutput), tolerance);
    EXPECT_LE(relativeError(gradQuery, wantGradQuery), tolerance);
    EXPECT_LE(relativeError(gradKey, wantGradKey), tolerance);
    EXPECT_LE(relativeError(gradValue, wantGradValue), tolerance);
  }

private:
  void addBackward(const Array &ofQuery, const Array &ofKey,
                   const Array &ofValue) {
    fb::AttentionT backward = command();
    backward.grad_output = gradOutput.view();
    backward.grad_query = ofQuery.view();
    backward.grad_key = ofKey.view();
    backward.grad_value = ofValue.view();
    addCommand(calls.step(), std::move(backward));
  }

  static void forEachRow(int64_t length, int64_t headCount, const auto &visit) {
    for (int64_t batch = 0; batch < batches; ++batch)
      for (int64_t position = 0; position < length; ++position)
        for (int64_t head = 0; head < headCount; ++head)
          visit(batch, position, head);
  }

  /// Hides the first third of the keys from every query but their own.
  void fillBias() {
    bias = calls.input(test.dtype, {test.biasBatches, test.biasHeads,
                                    test.queries, test.keys});
    Array rows = bias;
    rows.strides = {test.keys, 1};
    for (int64_t row = 0;
         row < test.biasBatches * test.biasHeads * test.queries; ++row)
      for (int64_t k = 0; k < test.keys; ++k)
        rows.set({row, k}, k < test.keys / 3 && k != row % test.queries
                               ? -INFINITY
                               : rows.get({row, k}) + test.biasOffset);
  }

  fb::AttentionT command() const {
    fb::AttentionT attention;
    attention.query = query.view();
    attention.key = key.view();
    attention.value = value.view();
    attention.bias = test.biasBatches ? bias.view() : nullptr;
    attention.seed = test.dropout != 0 ? seed.view() : nullptr;
    attention.output = output.view();
    attention.stats = stats.view();
    attention.workspace = LibraryCalls::noWorkspace();
    attention.scale = scale;
    attention.dropout = test.dropout;
    attention.causal = test.causal;
    return attention;
  }

  void addReferenceRow(int64_t b, int64_t q, int64_t h,
                       const std::map<Shape, bool> &kept) {
    int64_t g = h / (heads / test.keyHeads);
    int64_t keys = test.causal ? std::min(q + 1, test.keys) : test.keys;
    std::vector<double> weights(keys), gradWeights(keys);
    double sum = 0;
    for (int64_t k = 0; k < keys; ++k) {
      double score =
          test.biasBatches
              ? bias.get({b % test.biasBatches, h % test.biasHeads, q, k})
              : 0;
      for (int64_t d = 0; d < keySize; ++d)
        score += scale * query.get({b, q, h, d}) * key.get({b, k, g, d});
      weights[k] = std::exp(score);
      sum += weights[k];
    }
    wantStats[{b, h, q}] = std::log(sum);

    double meanGrad = 0;
    for (int64_t k = 0; k < keys; ++k) {
      weights[k] /= sum;
      double mask =
          kept.empty() ? 1 : kept.at({b, q, h, k}) / (1.0 - test.dropout);
      for (int64_t d = 0; d < test.valueSize; ++d) {
        double grad = gradOutput.get({b, q, h, d});
        wantOutput[{b, q, h, d}] += weights[k] * mask * value.get({b, k, g, d});
        wantGradValue[{b, k, g, d}] += weights[k] * mask * grad;
        gradWeights[k] += mask * grad * value.get({b, k, g, d});
      }
      meanGrad += weights[k] * gradWeights[k];
    }
    for (int64_t k = 0; k < keys; ++k) {
      double grad = scale * weights[k] * (gradWeights[k] - meanGrad);
      for (int64_t d = 0; d < keySize; ++d) {
        wantGradQuery[{b, q, h, d}] += grad * key.get({b, k, g, d});
        wantGradKey[{b, k, g, d}] += grad * query.get({b, q, h, d});
      }
    }
    // Keys that no query sees must get zeros.
    for (int64_t k = keys; k < test.keys && q == 0; ++k) {
      wantGradKey.try_emplace({b, k, g, 0});
      wantGradValue.try_emplace({b, k, g, 0});
    }
  }

  Case test;
  LibraryCalls calls{test.gpuArch};
  int64_t keySize = test.keySize;
  // The query is laid out heads first.
  Array query = calls.input(
      test.dtype, {batches, test.queries, heads, keySize},
      {heads * test.queries * keySize, keySize, test.queries * keySize, 1});
  Array key =
      calls.input(test.dtype, {batches, test.keys, test.keyHeads, keySize});
  Array value = calls.input(
      test.dtype, {batches, test.keys, test.keyHeads, test.valueSize});
  Array bias{};
  Array seed = calls.output(DType::I64, {1});
  Array output =
      calls.output(test.dtype, {batches, test.queries, heads, test.valueSize});
  Array stats = calls.output(DType::F32, {batches, heads, test.queries});
  Array gradOutput = calls.input(test.dtype, output.shape);
  Array gradQuery = calls.output(test.dtype, query.shape);
  Array gradKey = calls.output(test.dtype, key.shape);
  Array gradValue = calls.output(test.dtype, value.shape);
  Expected wantStats, wantOutput, wantGradQuery, wantGradKey, wantGradValue;
};

class AttentionTest : public testing::TestWithParam<Case> {};

TEST_P(AttentionTest, MatchesTheReference) {
  if (GetParam().gpuArch && countGpus() == 0)
    GTEST_SKIP() << "no GPU";
  Problem(GetParam()).check();
}

INSTANTIATE_TEST_SUITE_P(
    Cpu, AttentionTest,
    testing::Values(
        Case{.name = "Plain"},
        Case{.name = "CausalGrouped", .keyHeads = 2, .causal = true},
        Case{.name = "MoreKeys", .queries = 5, .keyHeads = 1, .causal = true},
        Case{.name = "MoreQueries", .keys = 5, .causal = true},
        Case{.name = "OneQuery", .queries = 1},
        Case{.name = "BiasPerBatch", .causal = true, .biasBatches = batches},
        Case{.name = "BiasPerHead", .biasBatches = 1, .biasHeads = heads},
        Case{.name = "LowScores", .biasBatches = 1, .biasOffset = -120},
        Case{.name = "Dropout", .keyHeads = 2, .causal = true, .dropout = 0.3F},
        Case{.name = "BF16", .dtype = DType::BF16, .biasBatches = 1},
        Case{.name = "F16", .dtype = DType::F16, .causal = true}),
    [](const auto &info) { return info.param.name; });

// Whatever the GPU, these meet what a stored artifact does on another card.
INSTANTIATE_TEST_SUITE_P(Cuda, AttentionTest,
                         testing::Values(Case{.name = "NoWorkspace",
                                              .dtype = DType::F16,
                                              .keyHeads = 2,
                                              .valueSize = 8,
                                              .causal = true,
                                              .gpuArch = 80},
                                         Case{.name = "LargeHeads",
                                              .dtype = DType::BF16,
                                              .queries = 21,
                                              .keys = 21,
                                              .keyHeads = 2,
                                              .keySize = 256,
                                              .valueSize = 256,
                                              .causal = true,
                                              .gpuArch = 80},
                                         Case{.name = "MoreKeys",
                                              .dtype = DType::F16,
                                              .queries = 5,
                                              .keyHeads = 1,
                                              .causal = true,
                                              .gpuArch = 80},
                                         Case{.name = "MoreQueries",
                                              .dtype = DType::F16,
                                              .keys = 5,
                                              .causal = true,
                                              .gpuArch = 80},
                                         Case{.name = "DeterministicBias",
                                              .dtype = DType::BF16,
                                              .valueSize = 8,
                                              .biasBatches = batches,
                                              .biasOffset = -120,
                                              .gpuArch = 100,
                                              .deterministic = true},
                                         Case{.name = "DeterministicDropout",
                                              .dtype = DType::F16,
                                              .keyHeads = 2,
                                              .valueSize = 8,
                                              .biasBatches = 1,
                                              .biasHeads = heads,
                                              .dropout = 0.3F,
                                              .gpuArch = 100,
                                              .deterministic = true}),
                         [](const auto &info) { return info.param.name; });

TEST(CudaAttention, PassesThatShareTheOverflowTakeTurns) {
  if (countGpus() == 0)
    GTEST_SKIP() << "no GPU";
  Problem problem(
      {.name = "", .dtype = DType::F16, .valueSize = 8, .gpuArch = 80});
  std::vector<Array> gradients;
  std::generate_n(std::back_inserter(gradients), 8,
                  [&] { return problem.addBackwardBeside(); });
  problem.check();
  for (const Array &gradient : gradients)
    EXPECT_LE(problem.errorOfQueries(gradient), 0x1p-11);
}

TEST(AttentionDropout, MasksFollowTheSeedAndAreIndependent) {
  Problem problem({.name = "", .valueSize = 70, .dropout = 0.25F});
  std::map<Shape, bool> first = problem.observeKept();
  EXPECT_TRUE(problem.observeKept() == first);
  problem.setSeed(2);
  std::map<Shape, bool> second = problem.observeKept();

  auto shareOf = [&](const auto &holds) {
    return static_cast<double>(std::ranges::count_if(first, holds)) /
           static_cast<double>(first.size());
  };
  // About five standard deviations for this many draws.
  constexpr double margin = 0.015;
  constexpr double chanceAgreement = 0.25 * 0.25 + 0.75 * 0.75;
  EXPECT_NEAR(shareOf([](const auto &draw) { return draw.second; }), 0.75,
              margin);
  EXPECT_NEAR(shareOf([&](const auto &draw) {
                return draw.second == second.at(draw.first);
              }),
              chanceAgreement, margin);
  Shape extents = first.rbegin()->first;
  for (size_t axis = 0; axis < extents.size(); ++axis)
    EXPECT_NEAR(shareOf([&](const auto &draw) {
                  Shape neighbour = draw.first;
                  neighbour[axis] = (neighbour[axis] + 1) % (extents[axis] + 1);
                  return draw.second == first.at(neighbour);
                }),
                chanceAgreement, margin)
        << "along axis " << axis;
}

} // namespace
} // namespace quipc::test
