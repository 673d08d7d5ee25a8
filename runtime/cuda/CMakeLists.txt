add_library(quipc_cuda MODULE
  AttentionLibrary.cpp Channels.cpp Communicators.cpp Context.cpp ConvolutionLibrary.cpp
  CudaBackend.cpp CudnnGraph.cpp Graph.cpp Hopper.cpp InputRing.cpp Joins.cpp Kernels.cpp Lane.cpp
  MatmulLibrary.cpp OwnAttention.cpp PartBuilder.cpp ReplaceNodes.cpp Run.cpp ServiceKernels.cpp
  Support.cpp Tuning.cpp)
target_include_directories(quipc_cuda PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(quipc_cuda PRIVATE QuipcLinks ${CMAKE_DL_LIBS})

# cuDNN opens NVRTC by name, and finds the wheel's copy only if that is loaded.
target_link_options(quipc_cuda PRIVATE LINKER:--no-as-needed)
quipc_link_wheel(quipc_cuda nvidia/cu13 libcudart.so.13 libcublasLt.so.13 libnvrtc.so.13)
quipc_link_wheel(quipc_cuda nvidia/cudnn libcudnn.so.9)

# NCCL is opened by name when there are several ranks.
quipc_link_wheel(quipc_cuda nvidia/nccl)
foreach(path BUILD_RPATH INSTALL_RPATH)
  set_property(TARGET quipc_cuda APPEND PROPERTY ${path} ${QUIPC_SITE_PACKAGES}/nvidia/nccl/lib)
endforeach()

# A kernel's arguments are filled in steps.
target_compile_options(quipc_cuda PRIVATE -Wno-missing-field-initializers)
include(OwnCode.cmake)

# cudnn_frontend is large, and runs only while graphs are built.
target_include_directories(quipc_cuda SYSTEM PRIVATE ${QUIPC_SITE_PACKAGES}/include)
set_source_files_properties(CudnnGraph.cpp PROPERTIES
  COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB COMPILE_OPTIONS -O0)
