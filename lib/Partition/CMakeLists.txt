quipc_compiler_library(QuipcPartition Partition.cpp SplitDevices.cpp VerifyLinks.cpp
  LINK ExecDialect QuipcTransforms)
