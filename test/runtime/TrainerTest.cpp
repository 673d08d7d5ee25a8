#include "Model.h"
#include "Pipeline.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <dlpack/dlpack.h>
#include <set>
#include <thread>

namespace quipc::test {
namespace {

class TrainerTest : public testing::Test {
protected:
  TrainerTest() { *tensorData<double>(trainer, Factor) = 1; }

  double step() { return wait(run(trainer, {input})).loss; }

  quipc_status tryRun(const char *program, const quipc_input *inputs,
                      size_t count) {
    quipc_result *result = nullptr;
    quipc_status status = quipc_trainer_run(trainer.get(), program, inputs,
                                            count, nullptr, &result);
    quipc_result_destroy(result);
    return status;
  }

  quipc_status tryCreate(void *const *lent = nullptr, int device = 0) {
    quipc_trainer *created = nullptr;
    quipc_options options = lending(lent);
    options.devices = &device;
    options.device_count = 1;
    quipc_status status =
        quipc_trainer_create(load(model).get(), &options, &created);
    quipc_trainer_destroy(created);
    return status;
  }

  quipc_status tryReload(void *const *lent = nullptr) {
    return quipc_trainer_reload(trainer.get(), load(model).get(), lent);
  }

  quipc_status setRate(double rate, size_t group = 0) {
    return quipc_trainer_set_hyperparameter(trainer.get(), group, QUIPC_LR,
                                            rate);
  }

  fb::ArtifactT model = modelArtifact();
  Trainer trainer = createTrainer(model);
  std::array<int64_t, 6> ids{2};
  quipc_input input{ids.data(), sizeof ids, 0, nullptr};
};

testing::AssertionResult refused(quipc_status status, const char *text) {
  return failed(status, QUIPC_INVALID_ARGUMENT, text);
}

TEST_F(TrainerTest, DescribesTheArtifact) {
  Artifact artifact = load(model);
  EXPECT_STREQ(quipc_artifact_plan(artifact.get()), "{}");
  EXPECT_EQ(quipc_artifact_tensor_count(artifact.get()), 7U);
  quipc_tensor_info info{};
  succeed(quipc_artifact_tensor_info(artifact.get(), Ids, &info));
  EXPECT_STREQ(info.name, "ids");
  EXPECT_EQ(info.role, QUIPC_ROLE_INPUT);
  EXPECT_EQ(info.dtype, QUIPC_I64);
  EXPECT_EQ(Shape(info.shape, info.shape + info.rank), (Shape{2, 3}));
  EXPECT_EQ(info.bytes, 48U);
  EXPECT_TRUE(refused(quipc_artifact_tensor_info(artifact.get(), 7, &info),
                      "tensor 7 does not exist"));
}

TEST_F(TrainerTest, HyperparametersTakeEffectFromTheNextRun) {
  EXPECT_EQ(step(), 1);
  succeed(setRate(0));
  EXPECT_EQ(step(), 1);
  succeed(setRate(4));
  EXPECT_EQ(step(), 9);
  EXPECT_TRUE(refused(setRate(1, 1), "group 1 does not exist"));
  EXPECT_TRUE(refused(setRate(NAN), "NaN"));
  EXPECT_EQ(step(), 17);
}

TEST_F(TrainerTest, HyperparametersAreThoseThatTheArtifactNames) {
  const quipc_artifact *artifact = quipc_trainer_artifact(trainer.get());
  EXPECT_STREQ(quipc_artifact_hyperparameter_name(artifact, 1), "patience");
  EXPECT_EQ(quipc_artifact_hyperparameter_name(artifact, 2), nullptr);
  double value = 0;
  succeed(quipc_trainer_get_named_hyperparameter(trainer.get(), 0, "patience",
                                                 &value));
  EXPECT_EQ(value, 7);
  succeed(quipc_trainer_set_named_hyperparameter(trainer.get(), 0, "lr", 3));
  EXPECT_EQ(step(), 6);
  EXPECT_TRUE(refused(
      quipc_trainer_set_hyperparameter(trainer.get(), 0, QUIPC_MOMENTUM, 1),
      "has no hyperparameter 'momentum'"));
  EXPECT_TRUE(refused(
      quipc_trainer_set_named_hyperparameter(trainer.get(), 0, nullptr, 1),
      "'name' is null"));
  model.hyperparameter_names[1] = "other";
  EXPECT_TRUE(
      failed(tryReload(), QUIPC_STATE_DIFFERS, "other hyperparameters"));
}

TEST_F(TrainerTest, ResultsOutliveLaterRunsAndTheTrainer) {
  std::vector<Result> results;
  std::generate_n(std::back_inserter(results), 100,
                  [&] { return run(trainer, {input}); });
  trainer.reset();
  std::jthread([&] {
    for (size_t index = 0; index < results.size(); ++index) {
      EXPECT_EQ(wait(results[index]).loss, index + 1);
      EXPECT_EQ(wait(results[index]).grad_norm, 2);
    }
  }).join();
}

TEST_F(TrainerTest, RefusesBadRunsAndKeepsItsState) {
  quipc_input tooShort{ids.data(), 40, 0, nullptr},
      null{nullptr, sizeof ids, 0, nullptr};
  EXPECT_TRUE(refused(tryRun("evaluate", &input, 1), "no program 'evaluate'"));
  EXPECT_TRUE(refused(tryRun("refresh", &input, 1), "quipc_trainer_refresh"));
  EXPECT_TRUE(refused(tryRun(nullptr, &input, 1), "'program' is null"));
  EXPECT_TRUE(refused(tryRun("step", nullptr, 1), "'inputs' is null"));
  EXPECT_TRUE(refused(tryRun("step", nullptr, 0), "expected 1 inputs, got 0"));
  EXPECT_TRUE(refused(tryRun("step", &tooShort, 1), "48 bytes, got 40"));
  EXPECT_TRUE(refused(tryRun("step", &null, 1), "input 'ids' is null"));
  EXPECT_TRUE(refused(quipc_trainer_refresh(nullptr, nullptr), "'trainer'"));
  EXPECT_EQ(step(), 1);
}

TEST_F(TrainerTest, NamesAnIndexOutOfRangeOnce) {
  ids[5] = 10;
  EXPECT_TRUE(failed(tryRun("step", &input, 1), QUIPC_INDEX_OUT_OF_RANGE,
                     "ids[1, 2] is out of range [0, 10) at embed (model.py:3); "
                     "the step was not applied"));
  succeed(quipc_trainer_refresh(trainer.get(), nullptr));
  ids[5] = 9;
  EXPECT_EQ(step(), 1);
}

TEST_F(TrainerTest, AFaultInRefreshStopsRuns) {
  model.index_checks[0]->input = -1;
  addLaunch(model, *model.programs[0], "storeSeven", {{Status, 16, 8}});
  succeed(tryReload());
  EXPECT_TRUE(failed(quipc_trainer_refresh(trainer.get(), nullptr),
                     QUIPC_INDEX_OUT_OF_RANGE, "computed index at position 7"));
  EXPECT_TRUE(refused(tryRun("step", &input, 1), "must succeed before a run"));
}

TEST_F(TrainerTest, UsesLentMemory) {
  alignas(16) std::array<double, 2> memory{3};
  std::array<void *, 7> lent{nullptr, memory.data()};
  trainer = createTrainer(model, lending(lent.data()));
  EXPECT_EQ(step(), 3);
  lent[Factor] = &memory[1];
  EXPECT_TRUE(refused(tryCreate(lent.data()), "'factor' is not aligned"));
  lent = {memory.data()};
  EXPECT_TRUE(refused(tryCreate(lent.data()), "lent for Parameter 'weight'"));
}

TEST_F(TrainerTest, MovesToOtherLentMemory) {
  alignas(16) std::array<double, 2> memory{3};
  std::array<void *, 7> lent{nullptr, &memory[1]};
  EXPECT_TRUE(refused(quipc_trainer_lend(trainer.get(), nullptr), "is null"));
  EXPECT_TRUE(
      refused(quipc_trainer_lend(trainer.get(), lent.data()), "not aligned"));
  EXPECT_EQ(step(), 1);
  lent[Factor] = memory.data();
  succeed(quipc_trainer_lend(trainer.get(), lent.data()));
  EXPECT_TRUE(refused(tryRun("step", &input, 1), "must succeed before a run"));
  // With no program of its own, this is a whole refresh.
  succeed(quipc_trainer_refresh_parameters(trainer.get(), nullptr));
  EXPECT_EQ(step(), 6);
}

TEST_F(TrainerTest, KnowsWhatARefreshReads) {
  EXPECT_FALSE(quipc_artifact_derives_from(load(model).get(), Factor));
  addLaunch(model, *model.programs[0], "storeSeven", {{Module, 0, 8}});
  EXPECT_TRUE(quipc_artifact_derives_from(load(model).get(), Factor));
  EXPECT_FALSE(quipc_artifact_derives_from(load(model).get(), Weight));
  EXPECT_FALSE(quipc_artifact_derives_from(load(model).get(), 99));
}

TEST_F(TrainerTest, SaysWhyItCannotBeCreated) {
  EXPECT_TRUE(refused(tryCreate(nullptr, 1), "only device 0"));
  model.kernels[0]->symbol = "absent";
  EXPECT_TRUE(failed(tryCreate(), QUIPC_INVALID_ARTIFACT, "kernel 'absent'"));
  // Must not be mistaken for the code of the trainer that is alive.
  model.code_objects[0]->binary = {1, 2, 3};
  EXPECT_TRUE(failed(tryCreate(), QUIPC_INVALID_ARTIFACT, "cannot load"));
  model.segments[Arena]->bytes = uint64_t{1} << 60;
  EXPECT_TRUE(
      failed(tryCreate(), QUIPC_OUT_OF_MEMORY, "1152921504606846976 bytes"));
}

TEST_F(TrainerTest, ChecksItsOptions) {
  auto create = [&](const quipc_options &options) {
    quipc_trainer *created = nullptr;
    quipc_status status =
        quipc_trainer_create(load(model).get(), &options, &created);
    quipc_trainer_destroy(created);
    return status;
  };
  struct {
    quipc_options known = lending(nullptr);
    int64_t later = 0;
  } newer;
  quipc_options &options = newer.known;
  options.size = sizeof newer;
  EXPECT_EQ(create(options), QUIPC_OK);
  newer.later = 1;
  EXPECT_TRUE(refused(create(options), "needs a newer runtime"));
  options.size = 0;
  EXPECT_TRUE(refused(create(options), "quipc_options.size"));
  options.timeout_seconds = NAN;
  options.size = offsetof(quipc_options, timeout_seconds);
  EXPECT_EQ(create(options), QUIPC_OK);
  options.size = sizeof options;
  EXPECT_TRUE(refused(create(options), "timeout_seconds must be a positive"));
  options = lending(nullptr);
  options.rank = 1;
  EXPECT_TRUE(refused(create(options), "rank 1 does not exist"));
  Pipeline pipeline(fb::Target::Cpu, 2, 2);
  model = std::move(pipeline.artifact);
  EXPECT_TRUE(refused(create(options), "needs the option all_reduce"));
  pipeline.options.device_count = 1;
  EXPECT_TRUE(refused(create(pipeline.options), "for 2 devices, and 1 were"));
}

TEST_F(TrainerTest, FillsReplicasFromTheFirstAndKeepsThemOverAReload) {
  Pipeline pipeline(fb::Target::Cpu, 3);
  fb::ArtifactT &artifact = pipeline.artifact;
  auto addFrozen = [&](uint32_t stage) {
    uint32_t segment = addSegment(artifact, fb::SegmentKind::Module, 8);
    artifact.segments[segment]->device = stage;
    addTensor(artifact, fb::Role::Frozen, "table", fb::DType::F64, {}, segment);
    return artifact.tensors.size() - 1;
  };
  size_t first = addFrozen(2);
  trainer = createTrainer(artifact);
  *tensorData<double>(trainer, 0) = 5;
  *tensorData<double>(trainer, first) = 6;
  // The new replica becomes the first.
  size_t second = addFrozen(0);
  std::swap(artifact.tensors[first], artifact.tensors[second]);
  succeed(quipc_trainer_reload(trainer.get(), load(artifact).get(), nullptr));
  succeed(quipc_trainer_refresh(trainer.get(), nullptr));
  EXPECT_EQ(pipeline.weights(trainer), std::vector(3, 5.0));
  EXPECT_EQ(*tensorData<double>(trainer, first), 6);
  EXPECT_EQ(*tensorData<double>(trainer, second), 6);
  quipc_tensor_info info{};
  succeed(quipc_artifact_tensor_info(quipc_trainer_artifact(trainer.get()),
                                     second, &info));
  EXPECT_EQ(info.device, 2U);
  EXPECT_EQ(info.first, first);
}

TEST_F(TrainerTest, LoadsTheCudaBackEnd) {
  model.target = fb::Target::Cuda;
  quipc_status status = tryCreate(nullptr, 999);
  EXPECT_TRUE(failed(status, QUIPC_DEVICE_ERROR, "cannot find a CUDA device") ||
              refused(status, "cuda:999 does not exist"))
      << quipc_last_error();
}

TEST_F(TrainerTest, DlpackKeepsMemoryAlive) {
  step();
  void *exported = nullptr;
  succeed(quipc_trainer_tensor_dlpack(trainer.get(), Weight, &exported));
  auto *managed = static_cast<DLManagedTensor *>(exported);
  const DLTensor &tensor = managed->dl_tensor;
  EXPECT_EQ(tensor.data, tensorData<double>(trainer, Weight));
  // A new trainer would be given the old one's memory, had that been freed.
  trainer.reset();
  trainer = createTrainer(model);
  EXPECT_EQ(*static_cast<double *>(tensor.data), 1);
  EXPECT_EQ(tensor.device.device_type, kDLCPU);
  EXPECT_EQ(tensor.dtype.code, kDLFloat);
  EXPECT_EQ(tensor.dtype.bits, 64);
  EXPECT_EQ(Shape(tensor.shape, tensor.shape + tensor.ndim), Shape{1});
  managed->deleter(managed);
}

TEST_F(TrainerTest, ReloadKeepsStateHyperparametersAndModuleTensors) {
  *tensorData<double>(trainer, Factor) = 10;
  succeed(setRate(2));
  Result before = run(trainer, {input});
  auto *weight = tensorData<double>(trainer, Weight);

  std::swap(model.tensors[Weight], model.tensors[Factor]);
  model.segments[Arena]->bytes = 1 << 20;
  addTensor(model, fb::Role::Frozen, "added", fb::DType::F64, {},
            addSegment(model, fb::SegmentKind::Module, 8));
  fb::ProgramT &evaluate = addProgram(model, "evaluate");
  addLaunch(model, evaluate, "checkIds", {{Inputs, 0, 48}, {Status, 16, 8}});
  addLaunch(model, evaluate, "copyWord", {{6, 0, 8}, {Status, 0, 8}});
  alignas(16) double added = 7;
  std::array<void *, 8> lent{};
  lent.back() = &added;
  succeed(tryReload(lent.data()));
  succeed(quipc_trainer_refresh(trainer.get(), nullptr));

  EXPECT_EQ(tensorData<double>(trainer, 1), weight);
  EXPECT_EQ(step(), 80);
  quipc_metrics evaluated = wait(run(trainer, {input}, "evaluate"));
  EXPECT_EQ(evaluated.loss, 7);
  EXPECT_EQ(evaluated.grad_norm, 0);
  EXPECT_EQ(wait(before).loss, 40);
}

TEST_F(TrainerTest, AFailedReloadKeepsTheTrainer) {
  step();
  model.tensors[Weight]->name = "other";
  EXPECT_TRUE(failed(tryReload(), QUIPC_STATE_DIFFERS,
                     "state differs at Parameter 'other'"));
  model = modelArtifact();
  model.tensors[Factor]->shape = {2};
  EXPECT_TRUE(failed(tryReload(), QUIPC_STATE_DIFFERS, "'factor' has changed"));
  model = modelArtifact();
  model.target = fb::Target::Cuda;
  EXPECT_TRUE(failed(tryReload(), QUIPC_STATE_DIFFERS, "another target"));
  model = modelArtifact();
  model.kernels[1]->symbol = "absent";
  EXPECT_TRUE(failed(tryReload(), QUIPC_INVALID_ARTIFACT, "kernel 'absent'"));
  model = modelArtifact();
  model.segments[Arena]->bytes = uint64_t{1} << 60;
  EXPECT_TRUE(failed(tryReload(), QUIPC_OUT_OF_MEMORY, "bytes"));
  EXPECT_TRUE(refused(tryRun("step", &input, 1), "quipc_trainer_refresh"));
  succeed(quipc_trainer_refresh(trainer.get(), nullptr));
  EXPECT_EQ(step(), 2);
}

/// A step of kernels whose results land in one array of counters.
class CpuSchedule : public testing::Test {
protected:
  static constexpr int64_t words = 1001;

  CpuSchedule() {
    addSegment(artifact, fb::SegmentKind::State, 8 * words);
    addSegment(artifact, fb::SegmentKind::Arena, 8);
    addTensor(artifact, fb::Role::Internal, "", fb::DType::I64, {words}, 0);
  }
  ~CpuSchedule() override { unsetenv("QUIPC_CPU_SHUFFLE"); }

  std::set<int64_t> outcomes() {
    Trainer trainer = createTrainer(artifact);
    std::set<int64_t> seen;
    for (int attempt = 0; attempt < 64; ++attempt) {
      run(trainer);
      seen.insert(*tensorData<int64_t>(trainer, 0));
    }
    return seen;
  }

  fb::ArtifactT artifact = emptyArtifact();
  fb::ProgramT &step = *artifact.programs[1];
};

TEST_F(CpuSchedule, RunsEveryBlockOnce) {
  addLaunch(artifact, step, "countBlocks", {{0, 0, 8 * words}}, words);
  Trainer trainer = createTrainer(artifact);
  run(trainer);
  const auto *counts = tensorData<int64_t>(trainer, 0);
  EXPECT_EQ(std::count(counts, counts + words, 1), words);
}

TEST_F(CpuSchedule, ShufflingExposesAMissingEdge) {
  addLaunch(artifact, step, "storeSeven", {{1, 0, 8}});
  addLaunch(artifact, step, "copyWord", {{1, 0, 8}, {0, 0, 8}});
  setenv("QUIPC_CPU_SHUFFLE", "1", 1);
  EXPECT_EQ(outcomes(), std::set<int64_t>{7});
  step.commands[1]->after.clear();
  EXPECT_EQ(outcomes(), (std::set<int64_t>{-1, 7}));
  setenv("QUIPC_CPU_SHUFFLE", "yes", 1);
  EXPECT_THROW(createTrainer(artifact), std::runtime_error);
}

} // namespace
} // namespace quipc::test
