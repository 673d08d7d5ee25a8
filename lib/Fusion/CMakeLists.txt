quipc_compiler_library(QuipcFusion
  AttentionMasks.cpp ChooseRoots.cpp Fuse.cpp FuseAttention.cpp FuseEpilogues.cpp Grouping.cpp Pieces.cpp
  Recomputation.cpp Rematerialize.cpp Roots.cpp Schedule.cpp SpelledAttention.cpp SplitReductions.cpp
  LINK QuipcTransforms)
