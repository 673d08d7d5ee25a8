quipc_compiler_library(QuipcPipeline Artifact.cpp Budget.cpp Pipeline.cpp Plan.cpp TextOutputs.cpp
  LINK QuipcAutodiff QuipcCodegen QuipcFormat QuipcFusion QuipcLowering QuipcMemory QuipcPartition QuipcTraining)
