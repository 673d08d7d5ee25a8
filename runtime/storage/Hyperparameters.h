#ifndef QUIPC_RUNTIME_STORAGE_HYPERPARAMETERS_H
#define QUIPC_RUNTIME_STORAGE_HYPERPARAMETERS_H

#include "storage/Tensors.h"

namespace quipc::storage {

/// A copy of the optimizer's numbers for each group. The clipping norm is not
/// among them: it is the caller's option, and no part of a run's state.
class Hyperparameters {
public:
  explicit Hyperparameters(quipc_trainer *trainer);

  /// As `hyperparameter/NAME`, with a number for each group.
  Tensors asTensors();
  /// Takes their entries out of a file's header.
  static safetensors::Header extract(safetensors::Header &header);
  /// Reads those that both have, or says why the file is another optimizer's.
  std::optional<std::string> read(const InputFile &file,
                                  const safetensors::Header &stored);
  /// Gives them to the trainer.
  void apply() const;

private:
  std::optional<std::string> readVersion1(const InputFile &file,
                                          const safetensors::Header &stored);

  quipc_trainer *trainer;
  int64_t groups;
  std::map<std::string, std::vector<double>> byName;
};

} // namespace quipc::storage

#endif // QUIPC_RUNTIME_STORAGE_HYPERPARAMETERS_H
