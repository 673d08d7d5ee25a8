#include "Batches.h"

#include "core/Error.h"
#include "storage/Tensors.h"

#include <algorithm>
#include <set>

namespace quipc::train {
namespace {

using safetensors::Type;

/// How many batches a stack of them, or their rows, hold; 0 if it is neither.
uint64_t countBatches(const Type &stored, const Type &batch) {
  const auto &have = stored.shape, &want = batch.shape;
  if (stored == batch)
    return 1;
  if (stored.dtype != batch.dtype || have.empty())
    return 0;
  if (std::equal(have.begin() + 1, have.end(), want.begin(), want.end()))
    return have[0];
  bool holdsRows =
      !want.empty() && want[0] > 0 && have[0] % want[0] == 0 &&
      std::equal(have.begin() + 1, have.end(), want.begin() + 1, want.end());
  return holdsRows ? have[0] / want[0] : 0;
}

std::string listNames(const safetensors::Header &header) {
  constexpr size_t mostNames = 8;
  std::string names;
  size_t listed = 0;
  for (const auto &[name, entry] : header) {
    if (++listed > mostNames)
      return names + " and more";
    names += fb::concat(names.empty() ? "'" : ", '", name, "'");
  }
  return names.empty() ? "none" : names;
}

} // namespace

Batches::Batches(const std::string &path, const quipc_artifact *artifact,
                 const std::string &kind)
    : file(path), header(file.readTensorHeader()) {
  std::set<std::string> programs;
  for (size_t index = 0;
       const char *name = quipc_artifact_program_name(artifact, index); ++index)
    if (name == kind || std::string_view(name).starts_with(kind + ":"))
      programs.insert(name);
  runtime::requireArgument(!programs.empty(), "the artifact has no program '",
                           kind, "' for '", path, "'");
  std::optional<std::string> firstProblem;
  for (const std::string &name : programs) {
    program = name;
    std::optional<std::string> problem =
        bind(artifact, name == kind ? "" : name.substr(kind.size() + 1));
    if (!problem)
      return;
    firstProblem = firstProblem.value_or(*problem);
  }
  throw runtime::Error(QUIPC_INVALID_FILE, "'", path,
                       "' does not fit the model: ", *firstProblem);
}

std::optional<std::string> Batches::bind(const quipc_artifact *artifact,
                                         const std::string &variant) {
  inputs.clear();
  count = 1;
  for (size_t index = 0; index < quipc_artifact_tensor_count(artifact);
       ++index) {
    quipc_tensor_info info;
    storage::check(quipc_artifact_tensor_info(artifact, index, &info));
    if (info.role != QUIPC_ROLE_INPUT || info.first != index ||
        info.variant != variant)
      continue;
    auto found = header.find(info.name);
    if (found == header.end())
      return fb::concat("it has no tensor '", info.name, "'; it has ",
                        listNames(header));
    const safetensors::Entry &entry = found->second;
    uint64_t held = countBatches(entry.type, Type::of(info));
    if (held == 0)
      return fb::concat("its '", info.name, "' is ", entry.type.text(),
                        ", which is not one or more whole batches of ",
                        Type::of(info).text());
    if (!inputs.empty() && held != count)
      return fb::concat("its '", info.name, "' holds ", held,
                        " batches, but the input before it ", count);
    count = held;
    inputs.push_back({entry.offset, std::string(info.bytes, '\0')});
  }
  return std::nullopt;
}

std::vector<quipc_input> Batches::read(uint64_t index) {
  std::vector<quipc_input> bound;
  for (auto &[offset, batch] : inputs) {
    file.read(offset + index % count * batch.size(), batch.data(),
              batch.size());
    bound.push_back({batch.data(), batch.size(), /*on_device=*/0, nullptr});
  }
  return bound;
}

} // namespace quipc::train
