#include "Ranks.h"

#include "Meeting.h"

#include <future>

namespace quipc::test {

void RanksTest::start(double firstTimeout) {
  connection = GetParam().join(ranks[0].pipeline, ranks[1].pipeline);
  onBoth([&](size_t rank) {
    Pipeline &pipeline = ranks[rank].pipeline;
    pipeline.options.rank = rank;
    pipeline.options.timeout_seconds = rank == 0 ? firstTimeout : 60;
    ranks[rank].trainer = createTrainer(pipeline.artifact, pipeline.options);
  });
}

void RanksTest::onBoth(const std::function<void(size_t rank)> &action) {
  std::future<void> other = std::async(std::launch::async, action, 1);
  action(0);
  other.get();
}

namespace {

constexpr std::array<Pipeline::Batch, 2> batches{
    {{{1, 2, 3, 4, 5}}, {{100, 200, 300, 400, 500}}}};

TEST_P(RanksTest, BothLearnFromTheJoinedBatch) {
  start();
  onBoth([&](size_t rank) {
    auto &[pipeline, trainer] = ranks[rank];
    EXPECT_EQ(wait(run(trainer, batches[rank].inputs())).loss, 1515);
    EXPECT_EQ(wait(run(trainer, batches[rank].inputs(), "evaluate")).loss,
              1515 + 20 * 515);
    EXPECT_EQ(pipeline.weights(trainer), std::vector(2, 515.0));
  });
}

TEST_P(RanksTest, DifferentProgramsAreRefused) {
  start();
  onBoth([&](size_t rank) {
    auto &[pipeline, trainer] = ranks[rank];
    EXPECT_TRUE(failed(
        tryStep(trainer, batches[rank].inputs(), rank ? "evaluate" : "step"),
        QUIPC_ABORTED, "the ranks run different programs"));
    EXPECT_EQ(pipeline.weights(trainer), std::vector(2, 0.0));
  });
}

TEST_P(RanksTest, AnAbsentRankIsAnErrorForGood) {
  start(0.2);
  auto &[pipeline, trainer] = ranks[0];
  EXPECT_TRUE(failed(tryStep(trainer, batches[0].inputs()), QUIPC_ABORTED,
                     "another rank has stalled or died"));
  EXPECT_EQ(pipeline.weights(trainer), std::vector(2, 0.0));
  EXPECT_TRUE(failed(quipc_trainer_refresh(trainer.get(), nullptr),
                     QUIPC_ABORTED, "cannot go on together"));
}

TEST_P(RanksTest, AnAbortedRanksValuesAreNotLearned) {
  start(0.2);
  onBoth([&](size_t rank) {
    auto &[pipeline, trainer] = ranks[rank];
    Pipeline::Batch batch{batches[rank].numbers, rank == 0 ? 0.6 : 0};
    EXPECT_TRUE(failed(tryStep(trainer, batch.inputs()), QUIPC_ABORTED,
                       rank == 0 ? "has stalled" : "another rank has"));
    EXPECT_EQ(pipeline.weights(trainer), std::vector(2, 0.0));
  });
}

int allReduce(void *meetings, size_t device, void *data, size_t count,
              quipc_dtype dtype, quipc_combiner combiner) {
  EXPECT_EQ(dtype, QUIPC_F64);
  return !static_cast<Meeting *>(meetings)[device].reduce(
      {static_cast<double *>(data), count}, combiner == QUIPC_SUM,
      std::chrono::seconds(1));
}

std::shared_ptr<void> joinByCallback(Pipeline &first, Pipeline &second) {
  auto meetings = std::make_shared<std::array<Meeting, 2>>();
  for (Pipeline *pipeline : {&first, &second}) {
    pipeline->options.all_reduce = allReduce;
    pipeline->options.all_reduce_context = meetings->data();
  }
  return meetings;
}

INSTANTIATE_TEST_SUITE_P(Cpu, RanksTest,
                         testing::Values(RankJoiner{fb::Target::Cpu,
                                                    joinByCallback}));

} // namespace
} // namespace quipc::test
