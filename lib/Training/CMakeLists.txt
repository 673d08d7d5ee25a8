quipc_compiler_library(QuipcTraining
  AddOptimizer.cpp BatchAnalysis.cpp DeclarePrograms.cpp LowerAccumulation.cpp LowerDropout.cpp
  LowerIndexChecks.cpp ScaleLoss.cpp UpdateRules.cpp WeighMicroBatches.cpp
  LINK QuipcTransforms)
