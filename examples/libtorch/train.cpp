// Trains the model of ../export_classifier.py on batches made by libtorch, and
// looks at its weights in place. Usage: train classifier.quip

#include "quipc/Runtime/checkpoint.h"
#include "quipc/Runtime/torch.h"

#include <ATen/ops/linear.h>
#include <ATen/ops/rand.h>

#include <fstream>
#include <iostream>
#include <sstream>

static void check(quipc_status status) {
  if (status != QUIPC_OK)
    throw quipc::TorchError(status, quipc_last_error());
}

static quipc_trainer *createTrainer(const std::string &path) {
  std::ostringstream file;
  if (!(file << std::ifstream(path, std::ios::binary).rdbuf()))
    throw std::runtime_error("cannot read " + path);
  quipc_artifact *artifact;
  quipc_trainer *trainer;
  check(quipc_artifact_load(file.view().data(), file.view().size(), &artifact));
  check(quipc_trainer_create(artifact, /*options=*/nullptr, &trainer));
  quipc_artifact_destroy(artifact);
  check(quipc_trainer_load_weights(trainer, (path + ".safetensors").c_str()));
  return trainer;
}

/// Points, and the quadrant of each.
static quipc::NamedTensors drawBatch(at::Device device) {
  at::Tensor points = at::rand({64, 2}, device).mul(2).sub(1);
  at::Tensor signs = points.gt(0).to(at::kLong);
  return {{"points", points},
          {"labels", signs.select(1, 0).mul(2).add(signs.select(1, 1))}};
}

int main(int argc, char **argv) try {
  if (argc != 2)
    throw std::runtime_error("usage: train classifier.quip");
  quipc_trainer *handle = createTrainer(argv[1]);
  check(quipc_trainer_set_hyperparameter(handle, /*group=*/0, QUIPC_LR, 0.02));
  quipc::TorchTrainer trainer(handle);
  quipc::NamedTensors weights = trainer.parameters();
  at::Device device = weights.at("0.weight").device();

  for (int step = 1; step <= 200; ++step) {
    quipc::TorchResult result = trainer.step(drawBatch(device));
    if (step == 1 || step % 50 == 0)
      std::cout << "step " << step << " loss " << result.wait().loss << "\n";
  }
  quipc_trainer_destroy(handle);

  // The views have followed every step, and outlive the trainer.
  quipc::NamedTensors batch = drawBatch(device);
  at::Tensor hidden =
      at::linear(batch["points"], weights["0.weight"], weights["0.bias"]);
  at::Tensor logits =
      at::linear(hidden.tanh(), weights["2.weight"], weights["2.bias"]);
  at::Tensor isRight = logits.argmax(1).eq(batch["labels"]);
  std::cout << "accuracy " << isRight.to(at::kFloat).mean().item<float>()
            << "\n";
} catch (const std::exception &error) {
  std::cerr << "error: " << error.what() << "\n";
  return EXIT_FAILURE;
}
