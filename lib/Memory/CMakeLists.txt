quipc_compiler_library(QuipcMemory OrderHazards.cpp PackBuffers.cpp VerifyRaces.cpp
  LINK ExecDialect QuipcPassBase)
