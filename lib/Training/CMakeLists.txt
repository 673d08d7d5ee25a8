quipc_compiler_library(QuipcTraining
  AddOptimizer.cpp BatchAnalysis.cpp Decision.cpp DeclarePrograms.cpp Dimensions.cpp LossScale.cpp LowerAccumulation.cpp
  LowerDropout.cpp LowerIndexChecks.cpp OwnLosses.cpp SplitRows.cpp Totals.cpp UpdateRules.cpp WeighMicroBatches.cpp
  LINK QuipcTransforms)
