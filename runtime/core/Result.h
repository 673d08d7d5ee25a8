#ifndef QUIPC_RUNTIME_CORE_RESULT_H
#define QUIPC_RUNTIME_CORE_RESULT_H

#include "core/Backend.h"

#include <atomic>
#include <optional>
#include <string>

namespace quipc::runtime {

/// Interprets the Status segment of one run. Usable from any thread.
class Result {
public:
  Result(std::shared_ptr<const fb::ArtifactT> artifact, bool isStep,
         std::shared_ptr<Completion> completion)
      : artifact(std::move(artifact)), completion(std::move(completion)),
        isStep(isStep) {}

  bool isReady() const { return completion->isReady(); }

  /// Throws the run's index fault, however often it is called.
  quipc_metrics wait();

  /// Waits, and returns the run's index fault if nobody has been told of it.
  std::optional<std::string> takeUnreportedFault();

private:
  std::optional<std::string> findFault() const;

  std::shared_ptr<const fb::ArtifactT> artifact;
  std::shared_ptr<Completion> completion;
  bool isStep;
  std::atomic<bool> reported = false;
};

/// A Status segment that reports no index fault.
std::vector<std::byte> faultlessStatus(const Image &image);

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_RESULT_H
