quipc_compiler_library(QuipcTransforms
  Decompose.cpp HoistInvariants.cpp SelectAttention.cpp Simplify.cpp StepEditor.cpp
  LINK QuipcAnalysis QuipcPassBase MLIRTransforms)
