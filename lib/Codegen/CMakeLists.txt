file(READ Prelude.inc PRELUDE)
file(READ CudaPrelude.inc CUDA_PRELUDE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Prelude.inc CudaPrelude.inc)
configure_file(Preludes.h.in Preludes.h @ONLY)

quipc_compiler_library(QuipcCodegen
  CpuEmitter.cpp CudaEmitter.cpp CudaTiling.cpp KernelPrinter.cpp Toolchain.cpp
  LINK ExecDialect QuipcAnalysis MLIRArithDialect LLVMTargetParser ${CMAKE_DL_LIBS})
