quipc_tablegen(ExecGenerated ExecOps.td
  ExecDialect.h.inc -gen-dialect-decls ExecDialect.cpp.inc -gen-dialect-defs
  ExecAttrs.h.inc -gen-attrdef-decls ExecAttrs.cpp.inc -gen-attrdef-defs
  ExecEnums.h.inc -gen-enum-decls ExecEnums.cpp.inc -gen-enum-defs
  ExecInterfaces.h.inc -gen-op-interface-decls ExecInterfaces.cpp.inc -gen-op-interface-defs
  ExecTypes.h.inc -gen-typedef-decls ExecTypes.cpp.inc -gen-typedef-defs
  ExecOps.h.inc -gen-op-decls ExecOps.cpp.inc -gen-op-defs)
quipc_tablegen(ExecGroupedGenerated GroupedOps.td GroupedOps.h.inc -gen-op-decls GroupedOps.cpp.inc -gen-op-defs)
quipc_tablegen(ExecQuantGenerated QuantOps.td QuantOps.h.inc -gen-op-decls QuantOps.cpp.inc -gen-op-defs)

quipc_compiler_library(ExecDialect ExecOps.cpp
  LINK QuipDialect
  GENERATED ExecGenerated ExecGroupedGenerated ExecQuantGenerated)
