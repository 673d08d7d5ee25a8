// Runs on the CPU, on the GPUs that there are, and on the recording CUDA layer.

#include "Pipeline.h"

#include <cmath>
#include <thread>

namespace quipc::test {
namespace {

using namespace std::chrono_literals;
using Batch = Pipeline::Batch;

struct Setting {
  const char *name;
  fb::Target target;
  quipc_link link;
};

class StagesTest : public testing::TestWithParam<Setting> {
protected:
  void SetUp() override {
    if (isCuda() && countGpus() == 0)
      GTEST_SKIP() << "no GPU";
    arrange(4);
  }

  static bool isCuda() { return GetParam().target == fb::Target::Cuda; }

  void arrange(uint32_t stages) {
    pipeline.emplace(GetParam().target, stages);
    pipeline->options.link = GetParam().link;
    weight = 0;
  }

  void start() {
    trainer = createTrainer(pipeline->artifact, pipeline->options);
  }

  /// Follows a step that is applied, and returns its loss.
  double learn(const Batch &learned) {
    double loss = pipeline->lossOf(learned, weight);
    weight = std::fmod(loss, 1000);
    return loss;
  }

  void expectWeights() const {
    EXPECT_EQ(pipeline->weights(trainer),
              std::vector(pipeline->devices.size(), weight));
  }

  void expectAStep() {
    EXPECT_EQ(wait(run(trainer, batch.inputs())).loss, learn(batch));
    expectWeights();
  }

  std::optional<Pipeline> pipeline;
  Trainer trainer{nullptr, quipc_trainer_destroy};
  Batch batch{{1, 20, 300, 4000, 50000}};
  double weight = 0;
};

TEST_P(StagesTest, EveryMessageOfQueuedRunsArrives) {
  for (uint32_t stages : {2, 4, 8}) {
    arrange(stages);
    start();
    std::vector<std::pair<Result, double>> runs;
    for (int index = 0; index < 60; ++index) {
      batch.numbers[index % 5] = 7 * index;
      // Nothing keeps the stages in step between two evaluations.
      bool isStep = index % 3 == 0;
      runs.emplace_back(
          run(trainer, batch.inputs(), isStep ? "step" : "evaluate"),
          isStep ? learn(batch) : pipeline->lossOf(batch, weight));
    }
    expectWeights();
    trainer.reset();
    for (const auto &[result, loss] : runs)
      ASSERT_EQ(wait(result).loss, loss);
  }
}

TEST_P(StagesTest, ASenderWaitsForASlowReceiver) {
  start();
  batch.delay = 0.02;
  expectAStep();
}

TEST_P(StagesTest, AWriteReachesEveryReplica) {
  start();
  weight = 3;
  succeed(quipc_trainer_write(trainer.get(), 2, 0, &weight, 8));
  expectWeights();
  EXPECT_TRUE(failed(tryStep(trainer, batch.inputs()), QUIPC_INVALID_ARGUMENT,
                     "quipc_trainer_refresh"));
  EXPECT_TRUE(failed(quipc_trainer_write(trainer.get(), 0, 1, &weight, 8),
                     QUIPC_INVALID_ARGUMENT, "lie outside 'weight'"));
  succeed(quipc_trainer_refresh(trainer.get(), nullptr));
  expectAStep();
}

TEST_P(StagesTest, AMetricComesFromItsOwnStage) {
  start();
  Result result = run(trainer, batch.inputs());
  double value = 0;
  succeed(quipc_result_metric(result.get(), "last", &value));
  EXPECT_EQ(value, 50000);
  EXPECT_TRUE(failed(quipc_result_metric(result.get(), "first", &value),
                     QUIPC_INVALID_ARGUMENT, "no metric 'first'"));
}

TEST_P(StagesTest, AStalledStageIsNamedAndNothingIsApplied) {
  pipeline->options.timeout_seconds = 0.3;
  start();
  expectAStep();
  Batch slow{batch.numbers, 1};
  quipc_status status = tryStep(trainer, slow.inputs());
  EXPECT_TRUE(failed(status, QUIPC_ABORTED, "the step was not applied"));
  EXPECT_TRUE(std::string(quipc_last_error()).starts_with("stage 1 "));
  EXPECT_TRUE(failed(status, QUIPC_ABORTED, "has stalled"));
  EXPECT_TRUE(
      failed(tryStep(trainer, batch.inputs()), QUIPC_ABORTED, "was not run"));
  expectWeights();
  succeed(quipc_trainer_refresh(trainer.get(), nullptr));
  expectAStep();
}

TEST_P(StagesTest, AnAbortAtAnyMomentAppliesEachStepEverywhereOrNowhere) {
  start();
  for (int round = 0; round < 40; ++round) {
    std::jthread aborter([&] {
      std::this_thread::sleep_for(round * 53us);
      quipc_trainer_abort(trainer.get());
    });
    std::vector<Result> queued;
    std::vector<quipc_input> inputs = batch.inputs();
    for (quipc_result *result = nullptr;
         quipc_trainer_run(trainer.get(), "step", inputs.data(), inputs.size(),
                           nullptr, &result) == QUIPC_OK;)
      queued.emplace_back(result, quipc_result_destroy);
    aborter.join();

    bool hasStopped = false;
    for (const Result &result : queued) {
      quipc_metrics metrics{};
      quipc_status status = quipc_result_wait(result.get(), &metrics);
      hasStopped |= status != QUIPC_OK;
      if (hasStopped)
        ASSERT_TRUE(failed(status, QUIPC_ABORTED, "the trainer was aborted"));
      else
        ASSERT_EQ(metrics.loss, learn(batch));
    }
    expectWeights();
    succeed(quipc_trainer_refresh(trainer.get(), nullptr));
  }
}

TEST_P(StagesTest, APollingCallerIsNeverHeldUp) {
  if (!isCuda())
    GTEST_SKIP() << "the CPU target runs at once";
  pipeline->options.poll_seconds = 0.01;
  start();
  Result slow = run(trainer, Batch{batch.numbers, 0.5}.inputs());
  quipc_metrics metrics{};
  EXPECT_EQ(quipc_result_wait(slow.get(), &metrics), QUIPC_PENDING);
  EXPECT_EQ(quipc_trainer_wait(trainer.get()), QUIPC_PENDING);
  std::vector<quipc_input> inputs = batch.inputs();
  quipc_status status = QUIPC_OK;
  for (quipc_result *result = nullptr; status == QUIPC_OK;) {
    learn(batch);
    status = quipc_trainer_run(trainer.get(), "step", inputs.data(),
                               inputs.size(), nullptr, &result);
    quipc_result_destroy(result);
  }
  EXPECT_EQ(status, QUIPC_PENDING);
  expectWeights();
}

TEST_P(StagesTest, AProfileTimesEachCommandAndChangesNothing) {
  start();
  expectAStep();
  Batch slow{batch.numbers, 0.03};
  std::vector<quipc_input> inputs = slow.inputs();
  const quipc_timing *timings = nullptr;
  size_t count = 0;
  succeed(quipc_trainer_profile(trainer.get(), "step", inputs.data(),
                                inputs.size(), nullptr, &timings, &count));
  size_t first = pipeline->part("step", 0).commands.size();
  ASSERT_GT(count, first + 2);
  EXPECT_STREQ(timings[first].name, "linger");
  EXPECT_EQ(timings[first].device, 1U);
  EXPECT_GT(timings[first].seconds, 0.01);
  EXPECT_LT(timings[first + 1].seconds, timings[first].seconds);
  EXPECT_STREQ(timings[first + 2].kind, "receive");
  EXPECT_EQ(timings[first + 2].bytes, 8);
  expectWeights();
  expectAStep();
}

TEST_P(StagesTest, AVariantHasInputsOfItsOwn) {
  fb::ArtifactT &artifact = pipeline->artifact;
  for (uint32_t stage = 0; stage < artifact.devices; ++stage)
    pipeline->part("evaluate", stage).name = "evaluate:short";
  addTensor(artifact, fb::Role::Input, "numbers", fb::DType::F64, {2},
            Pipeline::segment(0, fb::SegmentKind::Inputs), 8);
  artifact.tensors.back()->variant = "short";
  start();
  expectAStep();
  batch.numbers[1] = 90;
  quipc_input two{batch.numbers.data(), 16, 0, nullptr};
  EXPECT_EQ(wait(run(trainer, {two}, "evaluate:short")).loss,
            pipeline->lossOf(batch, weight));
}

TEST_P(StagesTest, ALargeInputArrivesWhole) {
  constexpr int64_t words = (80 << 17) + 3;
  fb::ArtifactT &artifact = pipeline->artifact;
  uint32_t inputs = Pipeline::segment(2, fb::SegmentKind::Inputs);
  artifact.segments[inputs]->bytes = 8 * words + 8;
  addTensor(artifact, fb::Role::Input, "large", fb::DType::I64, {words}, inputs,
            8);
  start();
  std::vector<int64_t> large(words), arrived(words);
  for (int64_t index = 0; index < words; index += 1001)
    large[index] = index + 1;
  large.back() = -1;
  std::vector<quipc_input> given = batch.inputs();
  given.push_back({large.data(), 8 * words, 0, nullptr});
  run(trainer, given);
  succeed(quipc_trainer_read(trainer.get(), artifact.tensors.size() - 1, 0,
                             arrived.data(), 8 * words));
  EXPECT_TRUE(arrived == large);
}

INSTANTIATE_TEST_SUITE_P(
    Links, StagesTest,
    testing::Values(Setting{"Cpu", fb::Target::Cpu, QUIPC_LINK_AUTOMATIC},
                    Setting{"Cuda", fb::Target::Cuda, QUIPC_LINK_AUTOMATIC},
                    Setting{"CudaStaged", fb::Target::Cuda, QUIPC_LINK_STAGED}),
    [](const auto &info) { return info.param.name; });

} // namespace
} // namespace quipc::test
