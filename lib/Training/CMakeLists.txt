quipc_compiler_library(QuipcTraining
  AddOptimizer.cpp BatchAnalysis.cpp Decision.cpp DeclarePrograms.cpp LossScale.cpp LowerAccumulation.cpp
  LowerDropout.cpp LowerIndexChecks.cpp OwnLosses.cpp Routes.cpp RowPlace.cpp SplitRows.cpp Totals.cpp Updates.cpp
  WeighMicroBatches.cpp
  LINK QuipcOptimizers QuipcSharding QuipcTransforms)
