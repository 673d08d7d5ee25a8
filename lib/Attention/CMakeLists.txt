quipc_compiler_library(QuipcAttention
  Bands.cpp FuseAttention.cpp InlineTerms.cpp Masks.cpp SelectAttention.cpp SpelledAttention.cpp
  LINK QuipcTransforms)
