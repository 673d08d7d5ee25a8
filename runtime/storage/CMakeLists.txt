# `quipc-train` reads its batches with this too.
add_library(QuipcFiles STATIC File.cpp)
target_include_directories(QuipcFiles PUBLIC ..)
target_include_directories(QuipcFiles SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(QuipcFiles PUBLIC QuipcSafetensors)

add_library(QuipcStorage OBJECT Checkpoint.cpp Folder.cpp Frozen.cpp Hyperparameters.cpp Manifest.cpp Tensors.cpp)
target_link_libraries(QuipcStorage PUBLIC QuipcFiles)
add_dependencies(QuipcStorage QuipcFormat)
target_link_libraries(quipc_runtime PRIVATE QuipcStorage)
