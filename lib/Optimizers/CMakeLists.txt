quipc_compiler_library(QuipcOptimizers Optimizers.cpp TracedRule.cpp LINK QuipDialect)
