#include "storage/Tensors.h"

#include <algorithm>
#include <cstring>

namespace quipc::storage {

Tensors findTensors(quipc_trainer *trainer,
                    std::initializer_list<quipc_role> roles,
                    const std::string &prefix) {
  const quipc_artifact *artifact = quipc_trainer_artifact(trainer);
  Tensors tensors;
  for (size_t index = 0; index < quipc_artifact_tensor_count(artifact);
       ++index) {
    quipc_tensor_info info;
    check(quipc_artifact_tensor_info(artifact, index, &info));
    if (info.first != index || std::ranges::count(roles, info.role) == 0)
      continue;
    tensors[prefix + info.name] = {
        safetensors::Type::of(info), info.bytes,
        [=](uint64_t offset, void *data, size_t bytes) {
          check(quipc_trainer_read(trainer, index, offset, data, bytes));
        },
        [=](uint64_t offset, const void *data, size_t bytes) {
          check(quipc_trainer_write(trainer, index, offset, data, bytes));
        }};
  }
  return tensors;
}

Tensor viewHostMemory(safetensors::Type type, void *memory) {
  uint64_t total = safetensors::elementBytes(type.dtype);
  for (int64_t size : type.shape)
    total *= size;
  auto *start = static_cast<char *>(memory);
  return {std::move(type), total,
          [=](uint64_t offset, void *data, size_t bytes) {
            std::memcpy(data, start + offset, bytes);
          },
          [=](uint64_t offset, const void *data, size_t bytes) {
            std::memcpy(start + offset, data, bytes);
          }};
}

Digest writeTensors(const Tensors &tensors, OutputFile file) {
  safetensors::Header header;
  for (const auto &[name, tensor] : tensors)
    header[name] = {tensor.type, tensor.bytes};
  std::string defect;
  std::optional layout = safetensors::layOut(header, defect);
  if (!layout)
    throw runtime::Error(QUIPC_INVALID_ARGUMENT,
                         "cannot store the tensors: ", defect);

  file.append(layout->start);
  std::string piece;
  for (const std::string &name : layout->order) {
    const Tensor &tensor = tensors.at(name);
    forEachPiece(tensor.bytes, [&](uint64_t offset, size_t bytes) {
      piece.resize(bytes);
      tensor.read(offset, piece.data(), bytes);
      file.append(piece);
    });
  }
  return file.finish();
}

std::string describeTypes(const std::string &name, const std::string &stored,
                          const std::string &wanted) {
  return fb::concat("its '", name, "' is ", stored, ", but the trainer's is ",
                    wanted);
}

std::optional<std::string> findMismatch(const Tensors &tensors,
                                        const safetensors::Header &header) {
  for (const auto &[name, tensor] : tensors) {
    auto stored = header.find(name);
    if (stored == header.end())
      return fb::concat("it has no '", name, "'");
    if (stored->second.type != tensor.type)
      return describeTypes(name, stored->second.type.text(),
                           tensor.type.text());
  }
  return std::nullopt;
}

void readTensors(const Tensors &tensors, const InputFile &file,
                 const safetensors::Header &header) {
  std::string piece;
  for (const auto &named : tensors)
    forEachPiece(named.second.bytes, [&](uint64_t offset, size_t bytes) {
      piece.resize(bytes);
      file.read(header.at(named.first).offset + offset, piece.data(), bytes);
      named.second.write(offset, piece.data(), bytes);
    });
}

} // namespace quipc::storage
