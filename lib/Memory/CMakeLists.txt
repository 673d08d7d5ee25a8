quipc_compiler_library(QuipcMemory
  Borrowing.cpp OrderHazards.cpp PackBuffers.cpp Packing.cpp ParkBuffers.cpp Parking.cpp PlaceOnHost.cpp
  Resting.cpp Skyline.cpp VerifyRaces.cpp
  LINK QuipcTransforms ExecDialect QuipDialect QuipcPassBase)
