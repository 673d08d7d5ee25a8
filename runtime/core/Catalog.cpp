#include "core/Catalog.h"

#include "core/Error.h"
#include "quipc/Format/Layout.h"
#include "quipc/Format/Operands.h"

#include <algorithm>
#include <map>
#include <set>

namespace quipc::runtime {

Catalog::Catalog(std::unique_ptr<const fb::ArtifactT> contents)
    : artifact(std::move(contents)), replicas(artifact->tensors.size()) {
  std::map<fb::TensorIdentity, size_t> firsts;
  std::map<std::string_view, std::vector<size_t>> inputsOfVariant;
  for (size_t index = 0; index < artifact->tensors.size(); ++index) {
    const fb::TensorT &tensor = *artifact->tensors[index];
    size_t first = firsts.emplace(fb::identityOf(tensor), index).first->second;
    firstReplica.push_back(first);
    replicas[first].push_back(index);
    if (first == index && tensor.role == fb::Role::Input)
      inputsOfVariant[tensor.variant].push_back(index);
  }

  std::map<std::string_view, size_t> positions;
  for (const auto &part : artifact->programs) {
    auto [position, isNew] = positions.emplace(part->name, programs.size());
    auto [kind, variant] = fb::splitProgramName(part->name);
    if (isNew)
      programs.push_back({part->name,
                          std::vector<const fb::ProgramT *>(artifact->devices),
                          inputsOfVariant[variant], kind == stepProgram});
    programs[position->second].parts[part->device] = part.get();
  }
  findSources();
}

void Catalog::findSources() {
  std::set<uint32_t> read;
  if (const Program *refresh = findProgram(refreshProgram))
    for (const fb::ProgramT *part : refresh->parts)
      for (const auto &command : part->commands)
        for (const fb::Operand &operand : fb::listOperands(command->operation))
          read.insert(operand.region.segment());
  std::set<std::string_view> rounded;
  for (const auto &tensor : artifact->tensors)
    if (tensor->role == fb::Role::WorkingCopy)
      rounded.insert(tensor->name);

  isSource.resize(artifact->tensors.size());
  for (size_t index = 0; index < isSource.size(); ++index) {
    const fb::TensorT &tensor = *artifact->tensors[index];
    if (tensor.role == fb::Role::Parameter
            ? rounded.contains(tensor.name)
            : tensor.role == fb::Role::Frozen && read.contains(tensor.segment))
      isSource[firstReplica[index]] = true;
  }
}

const Program *Catalog::findProgram(std::string_view name) const {
  auto found = std::ranges::find(programs, name, &Program::name);
  return found == programs.end() ? nullptr : &*found;
}

const fb::TensorT &Catalog::tensorAt(size_t index) const {
  requireArgument(index < artifact->tensors.size(), "tensor ", index,
                  " does not exist: the artifact has ",
                  artifact->tensors.size());
  return *artifact->tensors[index];
}

} // namespace quipc::runtime
