#ifndef QUIPC_RUNTIME_CORE_TRAINER_H
#define QUIPC_RUNTIME_CORE_TRAINER_H

#include "core/Backend.h"
#include "core/Result.h"

#include <deque>

namespace quipc::runtime {

/// The target-independent half of a `quipc_trainer`; quipc.h has its contract.
class Trainer {
public:
  Trainer(std::shared_ptr<const fb::ArtifactT> artifact, int device,
          void *const *lent);

  void reload(std::shared_ptr<const fb::ArtifactT> artifact, void *const *lent);
  void setHyperparameter(size_t group, size_t column, double value);
  void refresh(void *stream);
  std::shared_ptr<Result> run(std::string_view program,
                              std::span<const quipc_input> inputs,
                              void *stream);

  const Image &getImage() const { return image; }
  int getDevice() const { return device; }

private:
  void install(Image next);
  std::optional<size_t> findProgram(std::string_view name) const;
  void bindInputs(std::span<const quipc_input> inputs);
  void reportEarlierFault();
  std::shared_ptr<Result> submit(size_t program,
                                 std::span<const Transfer> inputs,
                                 std::vector<Transfer> settings, void *stream);

  int device;
  std::unique_ptr<Backend> backend;
  Image image;
  /// Null from a failed reload until the next refresh.
  std::unique_ptr<Executable> executable;
  bool needsRefresh = true;

  std::vector<double> hyperparameters;
  std::byte *deviceHyperparameters = nullptr;
  bool hyperparametersChanged = true;

  std::vector<const fb::TensorT *> inputTensors;
  std::vector<Transfer> inputTransfers;
  /// Queued runs whose index faults have not been looked for, oldest first.
  std::deque<std::shared_ptr<Result>> unchecked;
};

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_TRAINER_H
