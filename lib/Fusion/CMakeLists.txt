quipc_compiler_library(QuipcFusion
  ChooseRoots.cpp Fuse.cpp FuseEpilogues.cpp Grouping.cpp HostLink.cpp Pieces.cpp Playback.cpp
  Recomputation.cpp Rematerialize.cpp Roots.cpp Schedule.cpp SideJobs.cpp SplitReductions.cpp
  LINK QuipcCodegen QuipcTransforms)
