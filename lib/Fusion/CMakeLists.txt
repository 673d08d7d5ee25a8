quipc_compiler_library(QuipcFusion
  ChooseRoots.cpp DecodeAhead.cpp Fuse.cpp FuseEpilogues.cpp Grouping.cpp HostLink.cpp Pieces.cpp Playback.cpp
  Recomputation.cpp Rematerialize.cpp Roots.cpp Schedule.cpp SplitReductions.cpp
  LINK QuipcCodegen QuipcTransforms)
