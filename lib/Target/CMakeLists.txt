add_library(QuipcTarget STATIC Cards.cpp Cuda.cpp Libraries.cpp Overhead.cpp)
target_link_libraries(QuipcTarget PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(QuipcTarget PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(QuipcTarget PRIVATE -O2)
