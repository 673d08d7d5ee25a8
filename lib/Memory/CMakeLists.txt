quipc_compiler_library(QuipcMemory
  OrderHazards.cpp PackBuffers.cpp Packing.cpp Resting.cpp Skyline.cpp VerifyRaces.cpp
  LINK ExecDialect QuipcPassBase)
