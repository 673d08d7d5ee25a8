// Checks torch.h against libtorch's autograd, on the examples' classifier.

#include "classifier.h"
#include "quipc/Runtime/torch.h"
#include "rounded.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <c10/core/StreamGuard.h>

#include <cstdio>

using quipc::NamedTensors;

static void expect(bool condition, const std::string &what) {
  if (!condition)
    throw std::runtime_error("expected: " + what);
}

static NamedTensors copyOf(NamedTensors tensors) {
  for (auto &[name, tensor] : tensors)
    tensor = tensor.clone();
  return tensors;
}

static NamedTensors drawBatch(at::Device device) {
  return {
      {"points", at::rand({2, 64}, device).t()}, // not contiguous
      {"labels", at::randint(4, {64}, at::device(device).dtype(at::kLong))}};
}

static at::Tensor computeLoss(NamedTensors weights, NamedTensors batch) {
  at::Tensor hidden =
      at::linear(batch["points"], weights["0.weight"], weights["0.bias"]);
  return at::cross_entropy_loss(
      at::linear(hidden.tanh(), weights["2.weight"], weights["2.bias"]),
      batch["labels"]);
}

static void expectLoss(const quipc::TorchResult &result,
                       const at::Tensor &expected, double tolerance = 1e-5) {
  expect(std::abs(result.wait().loss / expected.item<double>() - 1) < tolerance,
         "libtorch's loss");
}

static void checkGradients(quipc::TorchTrainer &trainer, at::Device device) {
  NamedTensors batch = drawBatch(device), leaves = copyOf(trainer.parameters());
  for (auto &[name, leaf] : leaves)
    leaf.requires_grad_();
  at::Tensor loss = computeLoss(leaves, batch);
  loss.backward();
  expectLoss(trainer.backward(batch), loss);
  NamedTensors gradients = trainer.gradients();
  expect(gradients.size() == 4, "four gradients");
  for (const auto &[name, leaf] : leaves) {
    at::Tensor error = gradients.at(name).sub(leaf.grad()).norm();
    expect(error.div(leaf.grad().norm()).item<double>() < 1e-5,
           "autograd's gradient for " + name);
  }
}

/// Nothing here waits for the GPU before the last line.
static void checkOrder(quipc::TorchTrainer &trainer, at::Device device) {
  NamedTensors views = trainer.parameters(), batch = drawBatch(device);
  std::vector<std::pair<quipc::TorchResult, at::Tensor>> steps;
  int64_t size = device.is_cuda() ? 4096 : 1;
  for (int step = 0; step < 20; ++step) {
    at::Tensor delay = at::rand({size, size}, device);
    batch["points"].copy_(
        at::rand({64, 2}, device).add(delay.mm(delay).min().mul(0)));
    at::Tensor expected = computeLoss(views, batch);
    steps.emplace_back(trainer.step(batch), expected);
    batch["points"].fill_(1e9);
  }
  for (const auto &[result, expected] : steps)
    expectLoss(result, expected);
}

static void checkRefusal(quipc::TorchTrainer &trainer, NamedTensors batch,
                         const std::string &message) {
  try {
    trainer.step(batch);
  } catch (const quipc::TorchError &error) {
    return expect(error.what() == message, message + ", not " + error.what());
  }
  expect(false, message);
}

/// Under autocast the products read 16-bit copies of the weights.
static void checkWritesToViews() {
  rounded_trainer *handle;
  if (rounded_create(nullptr, nullptr, &handle) != QUIPC_OK)
    throw std::runtime_error(rounded_last_error());
  quipc::TorchTrainer trainer(rounded_runtime(handle));
  auto expectCurrent = [&](const NamedTensors &weights) {
    NamedTensors batch = drawBatch(weights.at("0.bias").device());
    expectLoss(trainer.evaluate(batch), computeLoss(weights, batch), 0.02);
  };
  trainer.parameters().at("2.weight").mul_(9);
  expectCurrent(copyOf(trainer.parameters()));
  NamedTensors views = trainer.parameters();
  for (double factor : {-1, 4}) {
    views["2.weight"].mul_(factor);
    expectCurrent(views);
  }
  rounded_destroy(handle);
}

int main() try {
  checkWritesToViews();
  classifier_trainer *handle;
  if (classifier_create(nullptr, nullptr, &handle) != QUIPC_OK)
    throw std::runtime_error(classifier_last_error());
  classifier_set_hyperparameter(handle, 0, QUIPC_LR, 0.05);
  quipc::TorchTrainer trainer(classifier_runtime(handle));
  NamedTensors views = trainer.parameters(), initial = copyOf(views);
  at::Device device = views.at("0.bias").device();
  c10::impl::VirtualGuardImpl streams(device.type());
  if (device.is_cuda())
    streams.synchronizeStream(streams.getStream(device));
  c10::StreamGuard guard(device.is_cuda() ? streams.getNewStream(device)
                                          : streams.getStream(device));

  checkGradients(trainer, device);
  checkOrder(trainer, device);
  expect(!views["2.weight"].equal(initial["2.weight"]), "views follow steps");
  views["0.weight"].mul_(3);
  trainer.refresh();
  checkGradients(trainer, device);
  NamedTensors batch = drawBatch(device);
  expectLoss(trainer.evaluate({{"points", batch["points"].cpu()},
                               {"labels", batch["labels"]}}),
             computeLoss(views, batch));

  checkRefusal(trainer, {{"points", batch["points"]}},
               "the batch has no 'labels'");
  batch["points"] = batch["points"].t();
  checkRefusal(trainer, batch,
               "input 'points' must be Float[64, 2], not Float[2, 64]");

  NamedTensors last = copyOf(views);
  classifier_destroy(handle);
  expect(views["0.bias"].equal(last["0.bias"]), "views outlive the trainer");
  std::puts(device.is_cuda() ? "passed on cuda" : "passed on cpu");
} catch (const std::exception &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
