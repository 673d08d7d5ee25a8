add_library(QuipcTarget STATIC Cards.cpp Cuda.cpp Libraries.cpp Overhead.cpp)
target_link_libraries(QuipcTarget PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(QuipcTarget PRIVATE -O2)
