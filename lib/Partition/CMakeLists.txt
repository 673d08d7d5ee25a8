quipc_compiler_library(QuipcPartition
  Balance.cpp ForwardPass.cpp Partition.cpp Schedule.cpp Simulation.cpp SplitDevices.cpp VerifyLinks.cpp
  LINK ExecDialect QuipcTransforms)
