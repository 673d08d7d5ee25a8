quipc_compiler_library(QuipcSupport Location.cpp Stages.cpp StridedLayout.cpp LINK MLIRIR)
