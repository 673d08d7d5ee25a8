foreach(part Prelude CpuPrelude CudaPrelude HadamardPrelude)
  file(READ ${part}.inc ${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${part}.inc)
endforeach()
foreach(part Arguments Instructions Products)
  set(header ${PROJECT_SOURCE_DIR}/kernels/${part}.h)
  file(READ ${header} text)
  string(REGEX REPLACE "#include [^\n]*" "" text "${text}")
  string(APPEND ProductPrelude "${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
endforeach()
configure_file(Preludes.h.in Preludes.h @ONLY)

quipc_compiler_library(QuipcCodegen
  CpuEmitter.cpp CudaEmitter.cpp CudaTiling.cpp DecodeEmitter.cpp Emitters.cpp EpilogueEmitter.cpp
  HadamardPlan.cpp KernelPrinter.cpp Toolchain.cpp VectorPrinter.cpp
  LINK ExecDialect QuipcAnalysis MLIRArithDialect LLVMTargetParser ${CMAKE_DL_LIBS})
