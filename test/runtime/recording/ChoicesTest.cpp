// How the CUDA back end chooses between alternatives.

#include "../Fixture.h"
#include "Machine.h"

#include <filesystem>
#include <span>

namespace quipc::test {
namespace {

namespace fs = std::filesystem;
using fb::SegmentKind;
using recording::faults, recording::tally;
using Kinds = std::vector<std::string>;

class ChoicesTest : public testing::Test {
protected:
  ChoicesTest() {
    std::string name = (fs::temp_directory_path() / "quipc-XXXXXX").string();
    cache = mkdtemp(name.data());
    setenv("QUIPC_CACHE_DIR", cache.c_str(), 1);
    faults().algorithms = {0};
    artifact.target = fb::Target::Cuda;
    artifact.gpu_arch = 90;
  }
  ~ChoicesTest() override { fs::remove_all(cache); }

  /// Adds a choice between a slow GEMM and a quick kernel, in that order.
  fb::ChoiceT &addChoice(uint32_t resultSegment, bool timed) {
    fb::ChoiceT choice;
    choice.timed = timed;
    auto matrix = [](uint32_t segment) {
      return Array{fb::DType::F32, {1, 1, 1}, {1, 1, 1}, segment, nullptr, 8}
          .view();
    };
    fb::MatmulT product;
    product.lhs = matrix(arena);
    product.rhs = matrix(arena);
    product.result = matrix(resultSegment);
    product.workspace = std::make_unique<fb::Region>(arena, 0, 0);
    fb::ProgramT slow, quick;
    addCommand(slow, std::move(product));
    addLaunch(artifact, quick, "add",
              {{arena, 0, 8}, {arena, 0, 8}, {resultSegment, 0, 8}});
    quick.commands[0]->operation.AsLaunch()->inputs = 2;
    for (fb::ProgramT *way : {&slow, &quick})
      choice.alternatives.emplace_back(new fb::AlternativeT)->steps =
          std::move(way->commands);
    addCommand(step(), std::move(choice));
    return *step().commands.back()->operation.AsChoice();
  }

  /// Of the steps that run.
  Kinds profile() {
    Trainer trainer = createTrainer(artifact);
    const quipc_timing *timings = nullptr;
    size_t count = 0;
    succeed(quipc_trainer_profile(trainer.get(), "step", nullptr, 0, nullptr,
                                  &timings, &count));
    Kinds kinds;
    for (const quipc_timing &timing : std::span(timings, count))
      kinds.emplace_back(timing.kind);
    return kinds;
  }

  fb::ProgramT &step() { return *artifact.programs[1]; }

  fs::path cache;
  fb::ArtifactT artifact = emptyArtifact();
  uint32_t arena = addSegment(artifact, SegmentKind::Arena, 256),
           state = addSegment(artifact, SegmentKind::State, 256);
};

TEST_F(ChoicesTest, OnlyATimedChoiceLeavesItsFirstAlternative) {
  addChoice(arena, /*timed=*/false);
  addChoice(arena, /*timed=*/true);
  EXPECT_EQ(profile(), (Kinds{"call", "kernel"}));
}

TEST_F(ChoicesTest, WhatWritesStateIsNeverTriedButFollowsItsLike) {
  addTensor(artifact, fb::Role::Parameter, "weight", fb::DType::F32, {}, state);
  addChoice(state, /*timed=*/true);
  EXPECT_EQ(*tensorData<float>(createTrainer(artifact), 0), 0);
  EXPECT_EQ(profile(), Kinds{"call"});
  addChoice(arena, /*timed=*/true);
  EXPECT_EQ(profile(), (Kinds{"kernel", "kernel"}));
}

TEST_F(ChoicesTest, AnotherCardLeavesOutSpecificKernels) {
  addChoice(arena, /*timed=*/true);
  fb::ChoiceT &preferred = addChoice(arena, /*timed=*/false);
  std::swap(preferred.alternatives[0], preferred.alternatives[1]);
  artifact.code_objects[0]->is_specific = true;
  EXPECT_EQ(profile(), (Kinds{"kernel", "kernel"}));
  faults().majorCapability = 10;
  EXPECT_EQ(profile(), (Kinds{"call", "call"}));

  preferred.alternatives.pop_back();
  quipc_trainer *trainer = nullptr;
  quipc_options options = lending(nullptr);
  EXPECT_TRUE(
      failed(quipc_trainer_create(load(artifact).get(), &options, &trainer),
             QUIPC_DEVICE_ERROR, "is sm_100: compile it again for this card"));
}

TEST_F(ChoicesTest, OnlyAnotherCardRunsCodeWithoutACubin) {
  fb::ChoiceT &choice = addChoice(arena, /*timed=*/false);
  std::swap(choice.alternatives[0], choice.alternatives[1]);
  artifact.code_objects[0]->binary.clear();
  artifact.code_objects[0]->ptx = "portable";
  EXPECT_EQ(profile(), Kinds{"call"});
  faults().majorCapability = 10;
  EXPECT_EQ(profile(), Kinds{"kernel"});
}

TEST_F(ChoicesTest, AnArenaOnTheHostIsPinned) {
  constexpr long bytes = 64 << 20;
  uint32_t host = addSegment(artifact, SegmentKind::Arena, bytes);
  artifact.segments[host]->space = fb::Space::Host;
  Trainer trainer = createTrainer(artifact);
  EXPECT_GE(tally().pinnedBytes, bytes);
}

} // namespace
} // namespace quipc::test
