add_library(quipc_cuda MODULE
  AttentionLibrary.cpp CudaBackend.cpp CudnnGraph.cpp Graph.cpp InputRing.cpp
  Kernels.cpp MatmulLibrary.cpp RunRing.cpp Support.cpp)
target_link_libraries(quipc_cuda PRIVATE QuipcFormat)

# cuDNN opens NVRTC by name, and finds the wheel's copy only if that is loaded.
target_link_options(quipc_cuda PRIVATE LINKER:--no-as-needed)
quipc_link_wheel(quipc_cuda nvidia/cu13 libcudart.so.13 libcublasLt.so.13 libnvrtc.so.13)
quipc_link_wheel(quipc_cuda nvidia/cudnn libcudnn.so.9)

# cudnn_frontend is large, and runs only while graphs are built.
target_include_directories(quipc_cuda SYSTEM PRIVATE ${QUIPC_SITE_PACKAGES}/include)
set_source_files_properties(CudnnGraph.cpp PROPERTIES
  COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB COMPILE_OPTIONS -O0)
