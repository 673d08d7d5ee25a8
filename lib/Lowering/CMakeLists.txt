quipc_compiler_library(QuipcLowering
  BufferAssignment.cpp ConvertQuipToExec.cpp ExpandPrograms.cpp KernelLibrary.cpp LayOutState.cpp
  LINK QuipcCodegen QuipcSharding QuipcTransforms ExecDialect MLIRArithDialect MLIRMathDialect)
