quipc_tablegen(QuipcVjpGenerated ../../include/quipc/Autodiff/VjpOpInterface.td
  VjpOpInterface.h.inc -gen-op-interface-decls VjpOpInterface.cpp.inc -gen-op-interface-defs)

quipc_compiler_library(QuipcAutodiff AttentionRules.cpp Differentiate.cpp ElementwiseRules.cpp GroupedRules.cpp
  QuantizationRules.cpp RecurrenceRules.cpp StructuredRules.cpp
  LINK QuipcTransforms
  GENERATED QuipcVjpGenerated)
