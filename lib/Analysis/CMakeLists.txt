quipc_compiler_library(QuipcAnalysis CostModel.cpp IndexExpr.cpp Indexing.cpp LINK ExecDialect QuipcSupport)
