quipc_compiler_library(QuipcSupport JsonText.cpp Location.cpp Stages.cpp WeightsPhases.cpp LINK QuipDialect)
