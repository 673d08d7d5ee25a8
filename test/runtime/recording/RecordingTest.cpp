// The CUDA back end on a machine of four GPUs.

#include "../Ranks.h"
#include "Machine.h"

#include <cuda_runtime_api.h>
#include <filesystem>
#include <fstream>

namespace quipc::test {
namespace {

namespace fs = std::filesystem;
using fb::DType, fb::SegmentKind;
using recording::faults, recording::tally;

/// Holds every test of this program to the machine's rules.
class Inspector : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo &) override { recording::reset(); }

  void OnTestEnd(const testing::TestInfo &) override {
    int current = -1;
    cudaGetDevice(&current);
    EXPECT_EQ(current, 0);
    EXPECT_EQ(recording::takeMisuses(), std::vector<std::string>{});
    EXPECT_EQ(tally().liveObjects, 0);
  }
};

void addLibraryCalls(Pipeline &pipeline, uint32_t stage) {
  uint32_t arena = Pipeline::segment(stage, SegmentKind::Arena);
  uint32_t state = Pipeline::segment(stage, SegmentKind::State);
  constexpr size_t bytes = 1 << 20;
  pipeline.artifact.segments[arena]->bytes = bytes;
  pipeline.artifact.segments[state]->bytes = bytes;
  auto view = [&](uint32_t segment, const Shape &shape, const Shape &strides) {
    return Array{DType::F32, shape, strides, segment, nullptr, bytes}.view();
  };
  auto matrix = [&](uint32_t segment) {
    return view(segment, {1, 256, 256}, {0, 256, 1});
  };
  auto pixel = [&] { return view(arena, {1, 1, 1, 1}, {1, 1, 1, 1}); };
  fb::MatmulT product;
  product.lhs = matrix(arena);
  product.rhs = matrix(arena);
  // It overwrites the weight.
  product.result = matrix(state);
  product.workspace = std::make_unique<fb::Region>(arena, 0, 0);
  fb::ProgramT &step = pipeline.part("step", stage);
  addCommand(step, std::move(product));
  addCommand(step, plainConvolution(pixel(), pixel(), pixel()));
}

class RecordingTest : public testing::Test {
protected:
  RecordingTest() {
    std::string name = (fs::temp_directory_path() / "quipc-XXXXXX").string();
    cache = mkdtemp(name.data());
    setenv("QUIPC_CACHE_DIR", cache.c_str(), 1);
  }
  ~RecordingTest() override { fs::remove_all(cache); }

  Trainer start() { return createTrainer(pipeline.artifact, pipeline.options); }

  void expectRightLoss(const Trainer &trainer) {
    EXPECT_EQ(wait(run(trainer, batch.inputs())).loss,
              pipeline.lossOf(batch, 0));
  }

  fs::path cache;
  Pipeline pipeline{fb::Target::Cuda, 4};
  Pipeline::Batch batch{{1, 20, 300, 4000, 50000}};
};

quipc_status tryCreate(const Pipeline &pipeline) {
  quipc_trainer *trainer = nullptr;
  quipc_status status = quipc_trainer_create(load(pipeline.artifact).get(),
                                             &pipeline.options, &trainer);
  quipc_trainer_destroy(trainer);
  return status;
}

TEST_F(RecordingTest, TheMachineNoticesTheWrongDevice) {
  cudaStream_t stream = nullptr;
  void *memory = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaMalloc(&memory, 8);
  cudaSetDevice(1);
  cudaMemsetAsync(memory, 0, 8, stream);
  cudaSetDevice(0);
  EXPECT_EQ(recording::takeMisuses().size(), 2U);
  cudaStreamDestroy(stream);
  cudaFree(memory);
}

TEST_F(RecordingTest, AStepIsOneLaunchOfOneGraphOnEachDevice) {
  Trainer trainer = start();
  long allocations = tally().allocations, peerReads = tally().peerReads;
  for (int step = 0; step < 50; ++step)
    run(trainer, batch.inputs());
  succeed(quipc_trainer_wait(trainer.get()));
  EXPECT_EQ(tally().instantiations, 4);
  EXPECT_EQ(tally().graphLaunches, 50 * 4);
  EXPECT_EQ(tally().allocations, allocations);
  EXPECT_EQ(tally().peerReads - peerReads, 50 * 3 * 5);
}

TEST_F(RecordingTest, LibraryCallsWorkOnAnyGpusAndLeaveNoMemsetNode) {
  std::ranges::copy(std::array{3, 1, 2, 3}, pipeline.devices.begin());
  for (uint32_t stage = 0; stage < 4; ++stage)
    addLibraryCalls(pipeline, stage);
  expectRightLoss(start());
  EXPECT_EQ(tally().blockingNodes, 0);
  EXPECT_EQ(tally().filledBytes, 4 * 4);
}

TEST_F(RecordingTest, WithoutPeerAccessLinksAreStaged) {
  faults().hasNoPeerAccess = true;
  expectRightLoss(start());
  EXPECT_EQ(tally().peerReads, 0);
}

TEST_F(RecordingTest, APeerLinkThatReturnsZerosIsStagedOrRefused) {
  faults().peersReadZeros = true;
  expectRightLoss(start());
  pipeline.options.link = QUIPC_LINK_PEER;
  EXPECT_TRUE(failed(tryCreate(pipeline), QUIPC_DEVICE_ERROR,
                     "the link from stage 0 (cuda:0) to stage 1 (cuda:1)"));
}

TEST_F(RecordingTest, APeerLinkThatHangsIsRefusedInTime) {
  auto create = [&] {
    faults().peersHang = true;
    pipeline.options.timeout_seconds = 0.1;
    quipc_status status = tryCreate(pipeline);
    std::cerr << quipc_last_error();
    fs::remove_all(cache);
    std::_Exit(status);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(create(), testing::ExitedWithCode(QUIPC_DEVICE_ERROR),
              "has not ended after 0.1 s.*QUIPC_LINK=staged");
}

TEST_F(RecordingTest, CallsThatNeedMoreThanTheArtifactReservesShareAWorkspace) {
  addLibraryCalls(pipeline, 1);
  addLibraryCalls(pipeline, 1);
  start();
  long allocations = tally().allocations.exchange(0);
  faults().cudnnWorkspaceBytes = 2 << 20;
  expectRightLoss(start());
  EXPECT_EQ(tally().allocations, allocations + 1);
}

TEST_F(RecordingTest,
       AnOldCublasNeverRunsItsFaultyAlgorithmBesideTensorMemory) {
  constexpr int faulty = 66;
  addLibraryCalls(pipeline, 1);
  pipeline.artifact.deterministic = true;
  auto choose = [&](int major, size_t version) {
    faults().majorCapability = major;
    faults().cublasVersion = version;
    start();
    return tally().algorithm.load();
  };
  faults().algorithms.assign(20, faulty);
  faults().algorithms.push_back(1);
  EXPECT_EQ(choose(9, 130100), faulty);
  EXPECT_EQ(choose(12, 130100), faulty);
  EXPECT_EQ(choose(10, 130101), faulty);
  EXPECT_EQ(choose(10, 120804), 1);
  EXPECT_EQ(choose(11, 130100), 1);
  faults().algorithms.pop_back();
  EXPECT_TRUE(failed(tryCreate(pipeline), QUIPC_DEVICE_ERROR,
                     "cuBLAS before 13.1.1.3"));
}

TEST_F(RecordingTest, BrokenHostMemoryIsRefused) {
  faults().hostReadsZeros = true;
  EXPECT_TRUE(
      failed(tryCreate(pipeline), QUIPC_DEVICE_ERROR,
             "stage 1 (cuda:1) does not work: a pattern does not pass"));
}

TEST_F(RecordingTest, AFailedStageIsNamedAtOnce) {
  Trainer trainer = start();
  faults().brokenGpu = 2;
  EXPECT_TRUE(failed(tryStep(trainer, batch.inputs()), QUIPC_DEVICE_ERROR,
                     "stage 2 (cuda:2) failed"));
  EXPECT_EQ(pipeline.weights(trainer), std::vector(4, 0.0));
}

TEST_F(RecordingTest, InputsMayLieOnAnyGpuAndStream) {
  faults().peersReadZeros = true;
  for (int gpu : {0, 3}) {
    Trainer trainer = start();
    cudaSetDevice(gpu);
    cudaStream_t stream = nullptr;
    void *numbers = nullptr;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaMalloc(&numbers, sizeof batch.numbers);
    cudaMemcpyAsync(numbers, batch.numbers.data(), sizeof batch.numbers,
                    cudaMemcpyDefault, stream);
    Result result = run(trainer, {{numbers, sizeof batch.numbers, 1, stream},
                                  batch.inputs()[1]});
    cudaMemsetAsync(numbers, 0, sizeof batch.numbers, stream);
    EXPECT_EQ(wait(result).loss, pipeline.lossOf(batch, 0));
    cudaStreamDestroy(stream);
    cudaFree(numbers);
    cudaSetDevice(0);
  }
}

TEST_F(RecordingTest, EachGraphCopiesTheSmallInputsOfItsOwnRun) {
  constexpr size_t runs = 100;
  std::ranges::fill(pipeline.devices, 0);
  Trainer trainer = start();
  void *memory = nullptr;
  cudaMalloc(&memory, runs * sizeof batch);
  auto *onGpu = static_cast<Pipeline::Batch *>(memory);
  std::vector batches(runs, batch);
  for (size_t number = 0; number < runs; ++number)
    batches[number].numbers[0] = static_cast<double>(number);
  cudaMemcpyAsync(onGpu, batches.data(), runs * sizeof batch, cudaMemcpyDefault,
                  nullptr);

  long copies = tally().copies;
  std::vector<Result> results;
  for (size_t number = 0; number < runs; ++number) {
    std::vector<quipc_input> inputs = onGpu[number].inputs();
    for (quipc_input &input : inputs)
      input.on_device = 1;
    results.push_back(run(trainer, inputs, "evaluate"));
  }
  for (size_t number = 0; number < runs; ++number)
    EXPECT_EQ(wait(results[number]).loss, pipeline.lossOf(batches[number], 0));
  EXPECT_EQ(tally().copies, copies);
  cudaFree(onGpu);
}

TEST_F(RecordingTest, PinnedMemoryDoesNotGrowWithTheBatch) {
  pipeline.artifact.segments[Pipeline::segment(0, SegmentKind::Inputs)]->bytes =
      100 << 20;
  Trainer trainer = start();
  EXPECT_LT(tally().pinnedBytes, 65 << 20);
}

TEST_F(RecordingTest, TheFasterProductIsFoundOnceWithoutChangingState) {
  addLibraryCalls(pipeline, 1);
  EXPECT_EQ(pipeline.weights(start()), std::vector(4, 0.0));
  EXPECT_EQ(tally().algorithm, 1);
  long launches = tally().graphLaunches;
  start();
  EXPECT_EQ(tally().algorithm, 1);
  pipeline.artifact.deterministic = true;
  start();
  EXPECT_EQ(tally().algorithm, 0);
  EXPECT_EQ(tally().graphLaunches, launches);

  pipeline.artifact.deterministic = false;
  for (const auto &entry : fs::directory_iterator(cache / "algorithms"))
    std::ofstream(entry.path()) << "77\ndamaged";
  start();
  EXPECT_EQ(tally().algorithm, 1);
}

TEST_F(RecordingTest, NoPauseForAnotherProcessChangesTheChoice) {
  addLibraryCalls(pipeline, 1);
  start();
  EXPECT_EQ(tally().graphLaunches, 3); // One warms up.
  for (long paused = 1; paused <= 3; ++paused) {
    fs::remove_all(cache);
    tally().graphLaunches = 0;
    faults().pauseIn = [=](long launch) { return launch == paused ? 2 : 0; };
    start();
    EXPECT_EQ(tally().algorithm, 1);
    long launches = tally().graphLaunches;
    start();
    EXPECT_EQ(tally().algorithm, 1);
    EXPECT_EQ(tally().graphLaunches, launches);
  }
}

TEST_F(RecordingTest, TimesThatNeverAgreeAreNotKept) {
  addLibraryCalls(pipeline, 1);
  faults().pauseIn = [](long launch) { return launch; };
  start();
  EXPECT_EQ(tally().algorithm, 0);
  faults().pauseIn = nullptr;
  start();
  EXPECT_EQ(tally().algorithm, 1);
}

std::shared_ptr<void> joinByNccl(Pipeline &first, Pipeline &second) {
  auto ids = std::make_shared<std::array<char, 2UL * QUIPC_NCCL_ID_BYTES>>();
  succeed(quipc_nccl_id(ids->data()));
  succeed(quipc_nccl_id(ids->data() + QUIPC_NCCL_ID_BYTES));
  first.options.nccl_ids = second.options.nccl_ids = ids->data();
  std::ranges::copy(std::array{2, 3}, second.devices.begin());
  return ids;
}

INSTANTIATE_TEST_SUITE_P(Cuda, RanksTest,
                         testing::Values(RankJoiner{fb::Target::Cuda,
                                                    joinByNccl}));

TEST_F(RecordingTest, NcclsHostNodesLeaveTheGraphsOfASharedGpuAndStillRun) {
  Pipeline first(fb::Target::Cuda, 2, 2), second(fb::Target::Cuda, 2, 2);
  std::shared_ptr<void> ids = joinByNccl(first, second);
  first.devices[1] = first.devices[0];
  second.devices[1] = second.devices[0];
  std::array trainers{createTrainer(first.artifact, first.options),
                      createTrainer(second.artifact, second.options)};
  std::array results{run(trainers[0], batch.inputs()),
                     run(trainers[1], batch.inputs())};
  for (const Result &result : results)
    EXPECT_EQ(wait(result).loss, 2 * first.lossOf(batch, 0));
  EXPECT_EQ(tally().blockingNodes, 0);
  // On each rank: one all-reduce and three roll calls.
  EXPECT_EQ(tally().hostCalls, 2 * 4);
}

TEST_F(RecordingTest, ARankThatNeverConnectsIsAnError) {
  Pipeline rank(fb::Target::Cuda, 2, 2), other(fb::Target::Cuda, 2, 2);
  std::shared_ptr<void> ids = joinByNccl(rank, other);
  rank.options.timeout_seconds = 0.5;
  faults().rankNeverConnects = true;
  EXPECT_TRUE(failed(tryCreate(rank), QUIPC_ABORTED,
                     "rank 0 waited 0.5 s for all 2 to connect"));
}

TEST_F(RecordingTest, AnyFailedCallOfStartUpIsAnErrorAndLeaksNothing) {
  Pipeline rank(fb::Target::Cuda, 2, 2), other(fb::Target::Cuda, 2, 2);
  addLibraryCalls(rank, 1);

  std::shared_ptr<void> ids = joinByNccl(rank, other);
  recording::reset();
  succeed(tryCreate(rank));
  long calls = tally().calls;
  EXPECT_GT(calls, 200);
  // Nothing is asked of the last calls, which wait for streams on the way out.
  constexpr long closingCalls = 4;
  for (long call = 1; call <= calls; ++call) {
    fs::remove_all(cache);
    recording::reset();
    faults().failingCall = call;
    ASSERT_EQ(tryCreate(rank) == QUIPC_OK, call > calls - closingCalls)
        << "call " << call << " of " << calls;
    ASSERT_EQ(tally().liveObjects, 0) << quipc_last_error();
  }
}

TEST_F(RecordingTest, AnyFailedCallOfAStepLeavesTheStagesAlike) {
  for (long call = 1;; ++call) {
    recording::reset();
    Trainer trainer = start();
    long before = tally().calls;
    faults().failingCall = before + call;
    quipc_status status = tryStep(trainer, batch.inputs());
    bool hasFailed = tally().calls >= faults().failingCall;
    faults().failingCall = 0;
    ASSERT_EQ(status != QUIPC_OK, hasFailed) << "call " << call;
    std::vector<double> weights = pipeline.weights(trainer);
    ASSERT_EQ(weights, std::vector(4, weights[0])) << quipc_last_error();
    if (!hasFailed)
      break;
  }
}

} // namespace
} // namespace quipc::test

int main(int argc, char **argv) {
  // The other program runs these.
  GTEST_FLAG_SET(filter, "-*/Cpu:Cpu/*");
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(
      new quipc::test::Inspector);
  return RUN_ALL_TESTS();
}
