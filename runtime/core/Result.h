#ifndef QUIPC_RUNTIME_CORE_RESULT_H
#define QUIPC_RUNTIME_CORE_RESULT_H

#include "core/Backend.h"

#include <atomic>
#include <optional>
#include <string>

namespace quipc::runtime {

/// Interprets the Status segments of one run. Usable from any thread.
class Result {
public:
  Result(std::shared_ptr<const fb::ArtifactT> artifact, bool isStep,
         std::shared_ptr<Completion> completion, std::optional<Seconds> poll)
      : artifact(std::move(artifact)), completion(std::move(completion)),
        isStep(isStep), poll(poll) {}

  bool isReady() const { return completion->waitUntil({}); }

  /// These throw the run's failure, however often they are called.
  quipc_metrics getMetrics();
  double getMetric(std::string_view name);

  /// Waits, and returns the run's index fault if nobody has been told of it.
  std::optional<std::string> takeUnreportedFault();

private:
  template <typename Scalar>
  Scalar read(const fb::TensorT &tensor) const;
  std::optional<std::string> findFault() const;
  void requireSuccess();

  std::shared_ptr<const fb::ArtifactT> artifact;
  std::shared_ptr<Completion> completion;
  bool isStep;
  std::optional<Seconds> poll;
  std::atomic<bool> reported = false;
};

/// Status segments that report no index fault.
Statuses faultlessStatuses(const Image &image);

} // namespace quipc::runtime

#endif // QUIPC_RUNTIME_CORE_RESULT_H
