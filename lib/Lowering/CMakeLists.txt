quipc_compiler_library(QuipcLowering
  BufferAssignment.cpp ConvertQuipToExec.cpp ExpandPrograms.cpp KernelLibrary.cpp LayOutState.cpp
  ScalarOps.cpp
  LINK QuipcTransforms ExecDialect MLIRArithDialect MLIRMathDialect)
