quipc_compiler_library(QuipcAnalysis IndexExpr.cpp Indexing.cpp LINK QuipDialect QuipcSupport)
