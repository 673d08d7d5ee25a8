quipc_compiler_library(QuipcMemory
  Borrowing.cpp OrderHazards.cpp PackBuffers.cpp Packing.cpp Resting.cpp Skyline.cpp VerifyRaces.cpp
  LINK ExecDialect QuipDialect QuipcPassBase)
