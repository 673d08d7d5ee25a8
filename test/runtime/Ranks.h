#ifndef QUIPC_TEST_RUNTIME_RANKS_H
#define QUIPC_TEST_RUNTIME_RANKS_H

#include "Pipeline.h"

#include <functional>

namespace quipc::test {

/// The tests of two ranks in one process. Each target says how they are joined.
struct RankJoiner {
  fb::Target target;
  /// Fills in both ranks' options. The result keeps them valid.
  std::function<std::shared_ptr<void>(Pipeline &, Pipeline &)> join;
};

class RanksTest : public testing::TestWithParam<RankJoiner> {
protected:
  struct Rank {
    Pipeline pipeline{GetParam().target, 2, 2};
    Trainer trainer{nullptr, quipc_trainer_destroy};
  };

  /// The second rank is always patient.
  void start(double firstTimeout = 60);
  void onBoth(const std::function<void(size_t rank)> &action);

  std::shared_ptr<void> connection;
  std::array<Rank, 2> ranks;
};

} // namespace quipc::test

#endif // QUIPC_TEST_RUNTIME_RANKS_H
