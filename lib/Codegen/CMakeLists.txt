foreach(part Prelude CpuPrelude CudaPrelude HadamardPrelude WarpGroupPrelude)
  file(READ ${part}.inc ${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${part}.inc)
endforeach()
file(GLOB kernel_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/*)
foreach(path IN LISTS kernel_files)
  file(READ ${path} text)
  cmake_path(GET path FILENAME name)
  string(APPEND KernelFiles "{\"${name}\", R\"file(${text})file\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endforeach()
configure_file(Preludes.h.in Preludes.h @ONLY)

quipc_compiler_library(QuipcCodegen
  CpuEmitter.cpp CudaEmitter.cpp CudaTiling.cpp DecodeEmitter.cpp Emitters.cpp EpilogueEmitter.cpp
  HadamardPlan.cpp KernelPrinter.cpp ScalarOps.cpp ScoreEmitter.cpp Toolchain.cpp VectorPrinter.cpp WarpGroupEmitter.cpp
  LINK ExecDialect QuipcAnalysis MLIRArithDialect MLIRMathDialect LLVMTargetParser ${CMAKE_DL_LIBS})
