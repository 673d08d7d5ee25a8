quipc_compiler_library(QuipcSupport Location.cpp StridedLayout.cpp LINK MLIRIR)
