quipc_compiler_library(QuipcTraining
  AddOptimizer.cpp BatchAnalysis.cpp DeclarePrograms.cpp LowerAccumulation.cpp LowerDropout.cpp
  LowerIndexChecks.cpp UpdateRules.cpp WeighMicroBatches.cpp
  LINK QuipcTransforms)
