quipc_compiler_library(QuipcTransforms
  ChunkHead.cpp ChunkRows.cpp Decompose.cpp HoistInvariants.cpp KeepDecoded.cpp SigmoidGates.cpp
  Simplify.cpp StepEditor.cpp
  GroupedProducts.cpp LabelledRows.cpp PaddedHead.cpp RowChunks.cpp
  LINK QuipcAnalysis QuipcProviderInterface QuipcPassBase MLIRAnalysis MLIRTransforms)
