quipc_compiler_library(QuipcPipeline
  Artifact.cpp ArtifactCommands.cpp ArtifactKernels.cpp Budget.cpp BudgetSearch.cpp DeviceSearch.cpp
  LargestVariants.cpp Pipeline.cpp Plan.cpp
  ShardingSearch.cpp SharedKernels.cpp StateLayouts.cpp TextOutputs.cpp Timing.cpp
  LINK QuipcAttention QuipcAutodiff QuipcCodegen QuipcFormat QuipcFusion QuipcLowering QuipcMemory QuipcPartition
       QuipcProducts QuipcProviders QuipcTraining)
