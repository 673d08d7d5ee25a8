#ifndef QUIPC_RUNTIME_CORE_CATALOG_H
#define QUIPC_RUNTIME_CORE_CATALOG_H

#include "quipc/Format/Artifact_generated.h"

#include <memory>
#include <string>
#include <vector>

namespace quipc::runtime {

constexpr std::string_view refreshProgram = "refresh";
/// The part of a refresh that follows the parameters. Old artifacts lack it.
constexpr std::string_view roundingProgram = "round_parameters";
constexpr std::string_view stepProgram = "step";

/// What all the devices run together under one name.
struct Program {
  std::string name;
  /// One for each device.
  std::vector<const fb::ProgramT *> parts;
  /// The first replica of each of its Input tensors.
  std::vector<size_t> inputs;
  bool isStep;
};

/// A verified artifact, with its programs and its replicas brought together.
struct Catalog {
  explicit Catalog(std::unique_ptr<const fb::ArtifactT> contents);

  const Program *findProgram(std::string_view name) const;
  /// Throws if there is none.
  const fb::TensorT &tensorAt(size_t index) const;
  const std::vector<size_t> &replicasOf(size_t tensor) const {
    return replicas[firstReplica[tensor]];
  }

  std::shared_ptr<const fb::ArtifactT> artifact;
  std::vector<Program> programs;
  std::vector<size_t> firstReplica;
  /// By first replica: whether a refresh derives something from that parameter
  /// or frozen tensor.
  std::vector<bool> isSource;

private:
  void findSources();

  std::vector<std::vector<size_t>> replicas;
};

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_CATALOG_H
