# cuDNN refuses a driver that lacks any function that it might call, so all that cuda.h declares get a body.
set(declaration "(CUDAAPI |^)(cu[A-Z][A-Za-z0-9_]*)\\(")
file(STRINGS ${QUIPC_SITE_PACKAGES}/nvidia/cu13/include/cuda.h lines REGEX ${declaration})
string(REGEX MATCHALL "cu[A-Z][A-Za-z0-9_]*\\(" functions "${lines}")
list(REMOVE_DUPLICATES functions)
list(TRANSFORM functions REPLACE ".+" "__attribute__((weak)) int \\0) { return 0@SEMICOLON@ }")
list(JOIN functions "\n" functions)
set(SEMICOLON ";")
file(CONFIGURE OUTPUT IdleDriver.c CONTENT "${functions}\n" @ONLY)

add_library(quipc-absent-driver SHARED Driver.cpp ${CMAKE_CURRENT_BINARY_DIR}/IdleDriver.c)
set_target_properties(quipc-absent-driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(quipc-check-cards CheckCards.cpp Cubin.cpp)
target_include_directories(quipc-check-cards PRIVATE ${PROJECT_SOURCE_DIR})
target_link_options(quipc-check-cards PRIVATE LINKER:--no-as-needed)
target_link_libraries(quipc-check-cards PRIVATE
  quipc-absent-driver quipc_cuda_cudnn QuipcTarget nlohmann_json::nlohmann_json)
quipc_link_cuda(quipc-check-cards 13 cudart cublasLt nvrtc)
quipc_link_wheel(quipc-check-cards nvidia/cudnn libcudnn.so.9)
set_source_files_properties(CheckCards.cpp PROPERTIES COMPILE_OPTIONS -O0)
