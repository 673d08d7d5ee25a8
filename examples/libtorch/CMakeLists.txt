cmake_minimum_required(VERSION 3.20)
project(train_with_libtorch CXX)

find_package(quipc REQUIRED)

# TORCH_ROOT is libtorch's folder, or that of the torch wheel. find_package(Torch) serves as well, but needs a CUDA toolkit.
set(TORCH_ROOT "" CACHE PATH "The folder with libtorch's include/ and lib/")
file(GLOB torch_libraries ${TORCH_ROOT}/lib/libtorch.so ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)
if(NOT torch_libraries)
  message(FATAL_ERROR "Set TORCH_ROOT to libtorch's folder")
endif()

add_executable(train train.cpp)
target_compile_features(train PRIVATE cxx_std_20)
target_include_directories(train SYSTEM PRIVATE ${TORCH_ROOT}/include)
# libtorch.so has no symbols of its own, but loads the CUDA half.
target_link_options(train PRIVATE LINKER:--no-as-needed)
target_link_libraries(train PRIVATE quipc::runtime ${torch_libraries})
