quipc_compiler_library(QuipcSupport JsonText.cpp Location.cpp Roofline.cpp Stages.cpp StridedLayout.cpp LINK MLIRIR QuipcTarget)
