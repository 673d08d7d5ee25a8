quipc_compiler_library(QuipcFusion Fuse.cpp Grouping.cpp Roots.cpp SplitReductions.cpp
  LINK QuipcTransforms)
