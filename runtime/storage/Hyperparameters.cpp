#include "storage/Hyperparameters.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace quipc::storage {
namespace {

constexpr std::string_view prefix = "hyperparameter/";
/// Version 1 has one table, with these columns for every optimizer.
constexpr const char *version1Table = "hyperparameters";
constexpr std::array version1Columns = {
    "lr", "weight_decay", "beta1", "beta2", "eps", "momentum", "dampening"};

std::optional<std::string> readMatching(const Tensors &tensors,
                                        const InputFile &file,
                                        const safetensors::Header &stored) {
  std::optional<std::string> mismatch = findMismatch(tensors, stored);
  if (!mismatch)
    readTensors(tensors, file, stored);
  return mismatch;
}

} // namespace

Hyperparameters::Hyperparameters(quipc_trainer *trainer) : trainer(trainer) {
  const quipc_artifact *artifact = quipc_trainer_artifact(trainer);
  groups = static_cast<int64_t>(quipc_artifact_group_count(artifact));
  for (size_t index = 0;
       const char *name = quipc_artifact_hyperparameter_name(artifact, index);
       ++index)
    for (int64_t group = 0; group < groups; ++group)
      check(quipc_trainer_get_named_hyperparameter(
          trainer, group, name, &byName[name].emplace_back()));
  byName.erase("max_grad_norm");
}

Tensors Hyperparameters::asTensors() {
  Tensors tensors;
  for (auto &[name, values] : byName)
    tensors[fb::concat(prefix, name)] =
        viewHostMemory({"F64", {groups}}, values.data());
  return tensors;
}

safetensors::Header Hyperparameters::extract(safetensors::Header &header) {
  safetensors::Header own = header;
  std::erase_if(own, [](const auto &entry) {
    return !entry.first.starts_with(prefix) && entry.first != version1Table;
  });
  std::erase_if(header,
                [&](const auto &entry) { return own.contains(entry.first); });
  return own;
}

std::optional<std::string>
Hyperparameters::readVersion1(const InputFile &file,
                              const safetensors::Header &stored) {
  constexpr int64_t columns = version1Columns.size();
  std::vector<double> table(groups * columns);
  if (std::optional<std::string> mismatch = readMatching(
          {{version1Table,
            viewHostMemory({"F64", {groups, columns}}, table.data())}},
          file, stored))
    return mismatch;
  for (int64_t index = 0; index < groups * columns; ++index)
    if (auto own = byName.find(version1Columns[index % columns]);
        own != byName.end())
      own->second[index / columns] = table[index];
  return std::nullopt;
}

std::optional<std::string>
Hyperparameters::read(const InputFile &file,
                      const safetensors::Header &stored) {
  // An artifact of version 1 also has the names of other optimizers.
  Tensors shared = asTensors();
  std::erase_if(
      shared, [&](const auto &entry) { return !stored.contains(entry.first); });
  if (stored.empty() && !byName.empty())
    return "it has no hyperparameters";
  if (std::optional<std::string> mismatch =
          stored.contains(version1Table) ? readVersion1(file, stored)
                                         : readMatching(shared, file, stored))
    return mismatch;
  for (const auto &[name, values] : byName)
    if (std::ranges::any_of(values, [](double x) { return std::isnan(x); }))
      return "one of its hyperparameters is NaN";
  return std::nullopt;
}

void Hyperparameters::apply() const {
  for (const auto &[name, values] : byName)
    for (int64_t group = 0; group < groups; ++group)
      check(quipc_trainer_set_named_hyperparameter(trainer, group, name.c_str(),
                                                   values[group]));
}

} // namespace quipc::storage
