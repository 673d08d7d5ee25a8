foreach(part Prelude CpuPrelude CudaPrelude HadamardPrelude)
  file(READ ${part}.inc ${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${part}.inc)
endforeach()
configure_file(Preludes.h.in Preludes.h @ONLY)

quipc_compiler_library(QuipcCodegen
  CpuEmitter.cpp CudaEmitter.cpp CudaTiling.cpp DecodeEmitter.cpp Emitters.cpp HadamardPlan.cpp
  KernelPrinter.cpp Toolchain.cpp
  LINK ExecDialect QuipcAnalysis MLIRArithDialect LLVMTargetParser ${CMAKE_DL_LIBS})
