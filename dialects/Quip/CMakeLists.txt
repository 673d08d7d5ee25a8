quipc_tablegen(QuipGenerated QuipOps.td
  QuipDialect.h.inc -gen-dialect-decls QuipDialect.cpp.inc -gen-dialect-defs
  QuipEnums.h.inc -gen-enum-decls QuipEnums.cpp.inc -gen-enum-defs
  QuipOps.h.inc -gen-op-decls QuipOps.cpp.inc -gen-op-defs)
quipc_tablegen(QuipQuantGenerated QuantOps.td QuantOps.h.inc -gen-op-decls QuantOps.cpp.inc -gen-op-defs)

quipc_compiler_library(QuipDialect QuipDialect.cpp Codecs.cpp Folders.cpp HadamardMatrix.cpp QuantOps.cpp
  TensorBuilder.cpp Verifiers.cpp
  LINK MLIRIR MLIRInferTypeOpInterface MLIRSideEffectInterfaces
  GENERATED QuipGenerated QuipQuantGenerated)
