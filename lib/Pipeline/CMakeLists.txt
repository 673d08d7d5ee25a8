quipc_compiler_library(QuipcPipeline
  Artifact.cpp ArtifactCommands.cpp ArtifactKernels.cpp Budget.cpp LargestVariants.cpp Pipeline.cpp Plan.cpp
  SharedKernels.cpp TextOutputs.cpp Timing.cpp
  LINK QuipcAutodiff QuipcCodegen QuipcFormat QuipcFusion QuipcLowering QuipcMemory QuipcPartition QuipcProducts
       QuipcProviders QuipcTraining)
