find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

add_library(quipc_runtime SHARED
  Backend.cpp CApi.cpp Catalog.cpp Dlpack.cpp Options.cpp Placement.cpp Profile.cpp Result.cpp
  Trainer.cpp)
target_include_directories(quipc_runtime SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(quipc_runtime PRIVATE QuipcLinks QuipcTarget ${CMAKE_DL_LIBS})
