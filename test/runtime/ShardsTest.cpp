// Sharded tensors and their collectives, as one rank of two sees them.

#include "Fixture.h"

#include <cstring>

namespace quipc::test {
namespace {

using fb::DType;

/// The weight is the elements 3 to 8 of two shards of 8.
struct Sharded {
  Sharded() {
    artifact.ranks = 2;
    artifact.programs.pop_back(); // a step would have to agree
    uint32_t state = addSegment(artifact, fb::SegmentKind::State, 256),
             arena = addSegment(artifact, fb::SegmentKind::Arena, 256);
    addTensor(artifact, fb::Role::Parameter, "weight", DType::U8, {2, 3},
              state);
    weight = artifact.tensors.back().get();
    weight->shard_elements = 8;
    weight->first_element = 3;

    fb::ProgramT &program = addProgram(artifact, "evaluate");
    fb::AllGatherT gathering;
    gathering.shard = std::make_unique<fb::Region>(state, 0, 8);
    gathering.whole = std::make_unique<fb::Region>(arena, 0, 16);
    addCommand(program, std::move(gathering));
    fb::ReduceScatterT scattering;
    scattering.whole = Array{DType::F32, {4}, {1}, arena, nullptr, 16}.view();
    scattering.shard = Array{DType::F32, {2}, {1}, state, nullptr, 8}.view();
    addCommand(program, std::move(scattering));
    gather = program.commands[0]->operation.AsAllGather();
    scatter = program.commands[1]->operation.AsReduceScatter();

    options.all_reduce = [](void *, size_t, void *, size_t, quipc_dtype,
                            quipc_combiner) { return 0; };
  }

  fb::ArtifactT artifact = emptyArtifact();
  fb::TensorT *weight;
  fb::AllGatherT *gather;
  fb::ReduceScatterT *scatter;
  quipc_options options = lending(nullptr);
};

void expectRefused(const char *text, void (*damage)(Sharded &)) {
  Sharded subject;
  load(subject.artifact);
  damage(subject);
  std::vector<uint8_t> bytes = serialize(subject.artifact);
  quipc_artifact *artifact = nullptr;
  EXPECT_TRUE(failed(quipc_artifact_load(bytes.data(), bytes.size(), &artifact),
                     QUIPC_INVALID_ARTIFACT, text));
}

#define EXPECT_REFUSED(text, ...)                                              \
  expectRefused(text, [](Sharded &it) { __VA_ARGS__; })

TEST(Shards, AreVerified) {
  EXPECT_REFUSED("cannot be sharded", it.artifact.ranks = 1);
  EXPECT_REFUSED("cannot be sharded", it.weight->role = fb::Role::Buffer);
  EXPECT_REFUSED("do not cover it", it.weight->first_element = 11);
  EXPECT_REFUSED("lie outside", it.weight->shard_elements = 257);
  EXPECT_REFUSED("overflows", it.weight->shard_elements = INT64_MAX);
  EXPECT_REFUSED("a shard for each rank", it.artifact.ranks = 4);
  EXPECT_REFUSED("overlap", *it.gather->shard =
                                fb::Region(it.gather->whole->segment(), 8, 8));
  EXPECT_REFUSED("fill their regions", it.scatter->shard->shape = {1});
  EXPECT_REFUSED("must both be F32", it.scatter->shard->dtype = DType::I32);
  EXPECT_REFUSED("cannot wait for other ranks",
                 it.artifact.programs.erase(it.artifact.programs.begin());
                 it.artifact.programs.back()->name = "refresh");
}

TEST(Shards, AWriteKeepsThisRanksPartAndAReadAsksForTheRest) {
  Sharded subject;
  subject.options.rank = 1;
  std::string text(6, ' ');
  for (bool hasCallback : {false, true}) {
    if (hasCallback)
      subject.options.read_shard = [](void *, size_t rank, size_t,
                                      size_t offset, void *data, size_t bytes) {
        std::memcpy(data, &"ABCDEF"[offset], bytes);
        return static_cast<int>(rank);
      };
    Trainer trainer = createTrainer(subject.artifact, subject.options);
    succeed(quipc_trainer_write(trainer.get(), 0, 0, "abcdef", 6));
    EXPECT_STREQ(tensorData<char>(trainer, 0), "f");
    quipc_status status = quipc_trainer_read(trainer.get(), 0, 2, &text[2], 4);
    EXPECT_TRUE(hasCallback ? testing::AssertionResult(status == QUIPC_OK)
                            : failed(status, QUIPC_INVALID_ARGUMENT,
                                     "needs the option read_shard"));
  }
  EXPECT_EQ(text, "  CDEf");

  quipc_share share;
  succeed(
      quipc_artifact_tensor_share(load(subject.artifact).get(), 0, 0, &share));
  EXPECT_EQ(std::tuple(share.is_sharded, share.offset, share.bytes, share.place,
                       share.stored_bytes),
            std::tuple(1, 0U, 5U, 3U, 8U));
}

} // namespace
} // namespace quipc::test
