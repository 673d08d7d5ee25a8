#ifndef QUIPC_RUNTIME_CORE_TRAINER_H
#define QUIPC_RUNTIME_CORE_TRAINER_H

#include "core/Backend.h"
#include "core/Profile.h"
#include "core/Result.h"

#include <deque>

namespace quipc::runtime {

/// The target-independent half of a `quipc_trainer`; quipc.h has its contract.
class Trainer {
public:
  Trainer(const std::shared_ptr<const Catalog> &catalog,
          const quipc_options &given);

  void reload(const std::shared_ptr<const Catalog> &catalog, void *const *lent);
  void lend(void *const *lent);
  void setHyperparameter(size_t group, std::string_view name, double value);
  double getHyperparameter(size_t group, std::string_view name) const;
  void read(size_t tensor, size_t offset, std::span<std::byte> data);
  void write(size_t tensor, size_t offset, std::span<const std::byte> data);

  void refresh(void *const *streams);
  void refreshParameters(void *const *streams);
  std::shared_ptr<Result> run(std::string_view name,
                              std::span<const quipc_input> inputs,
                              void *const *streams);
  Profile measure(std::string_view name, std::span<const quipc_input> inputs,
                  void *const *streams);
  void wait();
  void abort();

  const Image &getImage() const { return image; }
  int getOrdinal(size_t device) const { return options.ordinals[device]; }
  /// Throws unless the tensor exists and has memory.
  const fb::TensorT &placedTensor(size_t index) const;

private:
  void install(Image next, const Image *previous);
  size_t hyperparameterIndex(size_t group, std::string_view name) const;
  const fb::TensorT &beginAccess(size_t tensor, size_t offset,
                                 std::span<const std::byte> data);
  void readRemotely(size_t tensor, size_t rank, size_t offset,
                    std::span<std::byte> data) const;
  void drain();
  void synchronize(void *const *streams);
  void recoverFromAbort();
  void requireIntactState();
  void writeRank();
  const Program &findRunnable(std::string_view name, size_t inputCount);
  Request makeRequest(const Program &program,
                      std::span<const quipc_input> inputs,
                      void *const *streams);
  void deliver(size_t tensor, const quipc_input &input);
  /// Looks at the finished runs but the `spared` newest.
  void reportEarlierFault(size_t spared, const char *fate);
  std::shared_ptr<Result> submit(const Request &request,
                                 std::optional<Seconds> poll);

  Options options;
  std::unique_ptr<Backend> backend;
  Image image;
  /// Null from a failed reload until the next refresh.
  std::unique_ptr<Executable> executable;
  bool needsRefresh = true;

  std::vector<double> hyperparameters;
  std::vector<const fb::TensorT *> hyperparameterTensors;
  bool hyperparametersChanged = true;

  /// Kept, so that a run does not allocate them.
  std::vector<Delivery> deliveries;
  /// Queued runs whose index faults have not been looked for, oldest first.
  std::deque<std::shared_ptr<Result>> unchecked;
};

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_TRAINER_H
