quipc_tablegen(QuipAttrsGenerated QuipAttrs.td
  QuipDialect.h.inc -gen-dialect-decls QuipDialect.cpp.inc -gen-dialect-defs
  QuipEnums.h.inc -gen-enum-decls QuipEnums.cpp.inc -gen-enum-defs
  QuipAttrs.h.inc -gen-attrdef-decls QuipAttrs.cpp.inc -gen-attrdef-defs)
quipc_tablegen(QuipInterfacesGenerated Interfaces.td
  Interfaces.h.inc -gen-op-interface-decls Interfaces.cpp.inc -gen-op-interface-defs)
quipc_tablegen(QuipGenerated QuipOps.td QuipOps.h.inc -gen-op-decls QuipOps.cpp.inc -gen-op-defs)
quipc_tablegen(QuipAlignmentGenerated AlignmentOps.td
  AlignmentOps.h.inc -gen-op-decls AlignmentOps.cpp.inc -gen-op-defs)
quipc_tablegen(QuipFixedPointGenerated FixedPointOps.td
  FixedPointOps.h.inc -gen-op-decls FixedPointOps.cpp.inc -gen-op-defs)
quipc_tablegen(QuipFp8Generated Fp8Ops.td Fp8Ops.h.inc -gen-op-decls Fp8Ops.cpp.inc -gen-op-defs)
quipc_tablegen(QuipGroupedGenerated GroupedOps.td GroupedOps.h.inc -gen-op-decls GroupedOps.cpp.inc -gen-op-defs)
quipc_tablegen(QuipQuantGenerated QuantOps.td QuantOps.h.inc -gen-op-decls QuantOps.cpp.inc -gen-op-defs)
quipc_tablegen(QuipRecurrenceGenerated RecurrenceOps.td
  RecurrenceOps.h.inc -gen-op-decls RecurrenceOps.cpp.inc -gen-op-defs)
quipc_tablegen(QuipShardGenerated ShardOps.td ShardOps.h.inc -gen-op-decls ShardOps.cpp.inc -gen-op-defs)
quipc_tablegen(QuipSortGenerated SortOps.td SortOps.h.inc -gen-op-decls SortOps.cpp.inc -gen-op-defs)

quipc_compiler_library(QuipDialect
  AlignmentOps.cpp Annotations.cpp Attention.cpp Codecs.cpp DimensionRules.cpp FixedPointOps.cpp Folders.cpp Fp8Ops.cpp
  GroupedOps.cpp HadamardMatrix.cpp LibraryOps.cpp QuantOps.cpp QuipDialect.cpp RecurrenceOps.cpp ShardOps.cpp
  SortOps.cpp StridedLayout.cpp TensorBuilder.cpp Verifiers.cpp
  LINK MLIRFuncDialect MLIRInferTypeOpInterface MLIRSideEffectInterfaces QuipcTarget
  GENERATED QuipAttrsGenerated QuipInterfacesGenerated QuipGenerated QuipGroupedGenerated QuipQuantGenerated
    QuipAlignmentGenerated QuipRecurrenceGenerated QuipShardGenerated QuipFp8Generated QuipSortGenerated
    QuipFixedPointGenerated)
