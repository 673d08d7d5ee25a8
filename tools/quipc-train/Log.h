// Reports each step on standard output and in metrics.jsonl.

#ifndef QUIPC_TOOLS_QUIPC_TRAIN_LOG_H
#define QUIPC_TOOLS_QUIPC_TRAIN_LOG_H

#include "storage/File.h"

#include <fstream>

namespace quipc::train {

constexpr const char *metricsFile = "metrics.jsonl";

class Log {
public:
  /// Keeps the file's records of the first `steps` steps, and drops the rest.
  Log(const storage::Path &folder, uint64_t steps);

  void addStep(uint64_t step, const quipc_metrics &metrics);
  void addEvaluation(uint64_t step, double loss);

private:
  void addRecord(uint64_t step, const std::string &fields);

  storage::Path path;
  std::ofstream file;
};

} // namespace quipc::train

#endif // QUIPC_TOOLS_QUIPC_TRAIN_LOG_H
