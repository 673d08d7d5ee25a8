quipc_compiler_library(QuipcSupport JsonText.cpp Location.cpp Stages.cpp StridedLayout.cpp LINK MLIRIR)
