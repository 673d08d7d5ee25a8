quipc_compiler_library(QuipcTraining
  AddOptimizer.cpp BatchAnalysis.cpp Decision.cpp DeclarePrograms.cpp LossScale.cpp LowerAccumulation.cpp LowerDropout.cpp
  LowerIndexChecks.cpp UpdateRules.cpp WeighMicroBatches.cpp
  LINK QuipcTransforms)
