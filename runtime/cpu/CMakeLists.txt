find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(quipc_cpu MODULE
  Attention.cpp Collectives.cpp Convolution.cpp CpuBackend.cpp Matmul.cpp Matrix.cpp Parallel.cpp
  SharedObject.cpp)
target_link_libraries(quipc_cpu PRIVATE QuipcLinks OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
quipc_link_wheel(quipc_cpu scipy_openblas32 libscipy_openblas.so)
