// Streams a trainer's tensors to and from safetensors files.

#ifndef QUIPC_RUNTIME_STORAGE_TENSORS_H
#define QUIPC_RUNTIME_STORAGE_TENSORS_H

#include "core/Error.h"
#include "storage/File.h"

#include <initializer_list>

namespace quipc::storage {

/// Throws the C API's last error unless the call succeeded.
inline void check(quipc_status status) {
  if (status != QUIPC_OK)
    throw runtime::Error(status, quipc_last_error());
}

/// Something to store, wherever it lies.
struct Tensor {
  safetensors::Type type;
  uint64_t bytes;
  ReadPiece read;
  std::function<void(uint64_t offset, const void *data, size_t bytes)> write;
};

/// By their names in a file.
using Tensors = std::map<std::string, Tensor>;

/// The first replica of each tensor of these roles, under `prefix` and its
/// name.
Tensors findTensors(quipc_trainer *trainer,
                    std::initializer_list<quipc_role> roles,
                    const std::string &prefix = "");

/// A tensor in the host's memory, which must outlive it.
Tensor viewHostMemory(safetensors::Type type, void *memory);

Digest writeTensors(const Tensors &tensors, OutputFile file);

/// Why the file cannot fill all of `tensors`, or else nothing.
std::optional<std::string> findMismatch(const Tensors &tensors,
                                        const safetensors::Header &header);

/// Says that `name` is of one type in a file and of another in the trainer.
std::string describeTypes(const std::string &name, const std::string &stored,
                          const std::string &wanted);

void readTensors(const Tensors &tensors, const InputFile &file,
                 const safetensors::Header &header);

} // namespace quipc::storage

#endif // QUIPC_RUNTIME_STORAGE_TENSORS_H
