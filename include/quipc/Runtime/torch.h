// Drives a trainer with libtorch's tensors. Header-only: link libtorch 2.11 or
// later, and the quipc runtime.

#ifndef QUIPC_RUNTIME_TORCH_H
#define QUIPC_RUNTIME_TORCH_H

#include "quipc/Runtime/quipc.h"

#include <ATen/core/Tensor.h>
#include <ATen/dlpack.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace quipc {

/// By their names in the model, or in the batch.
using NamedTensors = std::map<std::string, at::Tensor>;

class TorchError : public std::runtime_error {
public:
  TorchError(quipc_status status, const std::string &message)
      : std::runtime_error(message), status(status) {}

  quipc_status status;
};

namespace detail {

template <typename Call>
void callUntilDone(const Call &call) {
  quipc_status status;
  while ((status = call()) == QUIPC_PENDING) {
  }
  if (status != QUIPC_OK)
    throw TorchError(status, quipc_last_error());
}

inline at::ScalarType toScalarType(quipc_dtype dtype) {
  constexpr at::ScalarType types[] = {
      at::kBool, at::kByte, at::kChar,     at::kShort, at::kInt,
      at::kLong, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  return types[dtype];
}

inline void *getCurrentStream(at::Device device) {
  if (!device.is_cuda())
    return nullptr;
  return c10::impl::VirtualGuardImpl(device.type())
      .getStream(device)
      .native_handle();
}

} // namespace detail

/// A queued run. It outlives later runs and its trainer.
class TorchResult {
public:
  explicit TorchResult(quipc_result *result)
      : result(result, quipc_result_destroy) {}

  quipc_metrics wait() const {
    quipc_metrics metrics;
    detail::callUntilDone(
        [&] { return quipc_result_wait(result.get(), &metrics); });
    return metrics;
  }

private:
  std::shared_ptr<quipc_result> result;
};

/// Each call follows the work on libtorch's current streams, and precedes what
/// they are given later. Failures are thrown as TorchError.
class TorchTrainer {
public:
  /// The trainer must outlive this object, and must not be reloaded.
  explicit TorchTrainer(quipc_trainer *trainer) : trainer(trainer) {
    const quipc_artifact *artifact = quipc_trainer_artifact(trainer);
    if (!artifact)
      throw TorchError(QUIPC_INVALID_ARGUMENT, "'trainer' is null");
    devices.resize(quipc_artifact_device_count(artifact), at::kCPU);
    tensors.resize(quipc_artifact_tensor_count(artifact));
    for (size_t index = 0; index < tensors.size(); ++index) {
      quipc_tensor_info &info = tensors[index];
      detail::callUntilDone(
          [&] { return quipc_artifact_tensor_info(artifact, index, &info); });
      if (info.role == QUIPC_ROLE_INPUT && info.first == index)
        inputsOfVariants[info.variant].push_back(index);
      devices[info.device] = getDevice(*borrow(index));
    }
  }

  /// Forward, backward and update. Returns without waiting for a GPU. The batch
  /// may be on any device, and may be overwritten or freed at once.
  TorchResult step(const NamedTensors &batch) { return run("step", batch); }
  /// Fills `gradients()`, and changes no state.
  TorchResult backward(const NamedTensors &batch) {
    return run("gradients", batch);
  }
  /// The loss in eval mode. Changes no state.
  TorchResult evaluate(const NamedTensors &batch) {
    return run("evaluate", batch);
  }

  /// These three give views of the trainer's memory, which keep it alive. The
  /// next run sees what is written to one.
  NamedTensors parameters() const { return view(QUIPC_ROLE_PARAMETER); }
  /// Unscaled and unclipped after `backward`, until the next run.
  NamedTensors gradients() const { return view(QUIPC_ROLE_GRADIENT); }
  NamedTensors view(quipc_role role) const {
    NamedTensors views;
    for (size_t index = 0; index < tensors.size(); ++index) {
      const quipc_tensor_info &info = tensors[index];
      if (info.role != role || info.first != index)
        continue;
      std::shared_ptr<DLManagedTensor> memory = borrow(index);
      if (isReplicated(index))
        viewsOfOthers.push_back(memory);
      else if (quipc_artifact_derives_from(quipc_trainer_artifact(trainer),
                                           index))
        (role == QUIPC_ROLE_PARAMETER ? viewsOfParameters : viewsOfOthers)
            .push_back(memory);
      void *data = static_cast<char *>(memory->dl_tensor.data) +
                   memory->dl_tensor.byte_offset;
      views[info.name] = at::from_blob(
          data, at::IntArrayRef(info.shape, info.rank), [memory](void *) {},
          at::device(devices[info.device])
              .dtype(detail::toScalarType(info.dtype)),
          devices[info.device]);
    }
    return views;
  }

  /// Needed after an abort, and after writing through the C API.
  void refresh() {
    std::vector<void *> streams = getStreams();
    detail::callUntilDone(
        [&] { return quipc_trainer_refresh(trainer, streams.data()); });
  }

private:
  using Views = std::vector<std::weak_ptr<DLManagedTensor>>;

  /// Gradients are only ever read from the first replica.
  bool isReplicated(size_t first) const {
    return tensors[first].role != QUIPC_ROLE_GRADIENT &&
           std::any_of(tensors.begin() + first + 1, tensors.end(),
                       [&](const auto &info) { return info.first == first; });
  }

  /// Whether any of them has been in use since the last call.
  static bool wereUsed(Views &views) {
    bool any = !views.empty();
    views.erase(std::remove_if(views.begin(), views.end(),
                               [](const auto &view) { return view.expired(); }),
                views.end());
    return any;
  }

  /// Nothing tells of a write through a view, so each that lives is suspect.
  void followViews(const std::vector<void *> &streams) {
    bool parameters = wereUsed(viewsOfParameters);
    if (wereUsed(viewsOfOthers))
      refresh();
    else if (parameters)
      detail::callUntilDone([&] {
        return quipc_trainer_refresh_parameters(trainer, streams.data());
      });
  }

  std::shared_ptr<DLManagedTensor> borrow(size_t index) const {
    void *managed = nullptr;
    detail::callUntilDone(
        [&] { return quipc_trainer_tensor_dlpack(trainer, index, &managed); });
    return {static_cast<DLManagedTensor *>(managed),
            [](DLManagedTensor *tensor) { tensor->deleter(tensor); }};
  }

  static at::Device getDevice(const DLManagedTensor &tensor) {
    DLDevice device = tensor.dl_tensor.device;
    if (device.device_type != kDLCUDA)
      return at::kCPU;
    return {at::kCUDA, static_cast<at::DeviceIndex>(device.device_id)};
  }

  std::vector<void *> getStreams() const {
    std::vector<void *> streams;
    streams.reserve(devices.size());
    for (at::Device device : devices)
      streams.push_back(detail::getCurrentStream(device));
    return streams;
  }

  /// Why the batch is not these inputs; empty if it is.
  std::string findMismatch(const NamedTensors &batch,
                           const std::vector<size_t> &inputs) const {
    for (size_t index : inputs) {
      const quipc_tensor_info &info = tensors[index];
      auto found = batch.find(info.name);
      if (found == batch.end() || !found->second.defined())
        return c10::str("the batch has no '", info.name, "'");
      const at::Tensor &tensor = found->second;
      at::IntArrayRef shape(info.shape, info.rank);
      at::ScalarType type = detail::toScalarType(info.dtype);
      if (tensor.scalar_type() != type || tensor.sizes() != shape)
        return c10::str("input '", info.name, "' must be ", type, shape,
                        ", not ", tensor.scalar_type(), tensor.sizes());
    }
    return "";
  }

  /// Runs the variant of the program that has the batch's shapes.
  TorchResult run(const std::string &program, const NamedTensors &batch) {
    for (const auto &[variant, inputs] : inputsOfVariants)
      if (findMismatch(batch, inputs).empty())
        return queue(variant.empty() ? program : program + ":" + variant, batch,
                     inputs);
    throw TorchError(QUIPC_INVALID_ARGUMENT,
                     findMismatch(batch, inputsOfVariants.at("")));
  }

  TorchResult queue(const std::string &program, const NamedTensors &batch,
                    const std::vector<size_t> &indices) {
    std::vector<at::Tensor> dense;
    std::vector<quipc_input> inputs;
    for (size_t index : indices) {
      at::Tensor tensor = batch.at(tensors[index].name).resolve_neg();
      if (!tensor.is_cuda() || !devices.front().is_cuda())
        tensor = tensor.cpu();
      const at::Tensor &kept = dense.emplace_back(tensor.contiguous());
      inputs.push_back({kept.const_data_ptr(), kept.nbytes(), kept.is_cuda(),
                        detail::getCurrentStream(kept.device())});
    }
    std::vector<void *> streams = getStreams();
    followViews(streams);
    quipc_result *result = nullptr;
    detail::callUntilDone([&] {
      return quipc_trainer_run(trainer, program.c_str(), inputs.data(),
                               inputs.size(), streams.data(), &result);
    });
    return TorchResult(result);
  }

  quipc_trainer *trainer;
  std::vector<quipc_tensor_info> tensors;
  std::vector<at::Device> devices;
  std::map<std::string, std::vector<size_t>> inputsOfVariants = {{"", {}}};
  /// Those of tensors that the trainer derives something from, or replicates.
  mutable Views viewsOfParameters, viewsOfOthers;
};

} // namespace quipc

#endif // QUIPC_RUNTIME_TORCH_H
