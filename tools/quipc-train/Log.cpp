#include "Log.h"

#include "quipc/Format/Message.h"

#include <charconv>
#include <cinttypes>
#include <cmath>
#include <iomanip>

namespace quipc::train {
namespace {

/// JSON has no NaN and no infinity.
std::string toJson(double number) {
  return std::isfinite(number) ? fb::concat(std::setprecision(17), number)
                               : "null";
}

/// A run that was killed has logged steps that its checkpoint does not hold.
uint64_t measureRecords(const storage::Path &path, uint64_t steps) {
  constexpr std::string_view start = R"({"step": )";
  std::ifstream file(path);
  uint64_t bytes = 0;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    uint64_t step = UINT64_MAX;
    if (line.starts_with(start))
      std::from_chars(line.data() + start.size(), line.data() + line.size(),
                      step);
    if (step > steps)
      break;
    bytes += line.size() + 1;
  }
  return bytes;
}

} // namespace

Log::Log(const storage::Path &folder, uint64_t steps)
    : path(folder / metricsFile) {
  storage::createFolder(folder);
  file.open(path, std::ios::app);
  storage::checkCall(file ? 0 : -1, "write", path);
  std::filesystem::resize_file(path, measureRecords(path, steps));
}

void Log::addStep(uint64_t step, const quipc_metrics &metrics) {
  addRecord(step, fb::concat(R"("loss": )", toJson(metrics.loss),
                             R"(, "grad_norm": )", toJson(metrics.grad_norm),
                             R"(, "skipped": )", std::boolalpha,
                             metrics.skipped != 0));
  std::printf("step %" PRIu64 " loss %.9g grad_norm %.6g%s\n", step,
              metrics.loss, metrics.grad_norm,
              metrics.skipped ? " skipped" : "");
}

void Log::addEvaluation(uint64_t step, double loss) {
  addRecord(step, R"("eval_loss": )" + toJson(loss));
  std::printf("step %" PRIu64 " eval_loss %.9g\n", step, loss);
}

void Log::addRecord(uint64_t step, const std::string &fields) {
  file << R"({"step": )" << step << ", " << fields << "}\n" << std::flush;
  storage::checkCall(file ? 0 : -1, "write", path);
}

} // namespace quipc::train
