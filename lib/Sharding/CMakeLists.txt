quipc_compiler_library(QuipcSharding PlaceGathers.cpp Shards.cpp ShardState.cpp LINK QuipcTransforms)
