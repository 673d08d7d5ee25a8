include(OwnCode.cmake)

# A kernel's arguments are filled in steps.
add_compile_options(-Wno-missing-field-initializers)
# cudnn_frontend is large, and runs only while graphs are built.
set_source_files_properties(CudnnGraph.cpp PROPERTIES
  COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB COMPILE_OPTIONS -O0)

# The same sources serve each release of CUDA. cuDNN's and NCCL's wheels have one layout for both.
function(quipc_cuda_backend backend cuda)
  # Apart, since the check of other cards plans with it too.
  add_library(${backend}_cudnn OBJECT CudnnGraph.cpp CudnnProblem.cpp)
  target_link_libraries(${backend}_cudnn PUBLIC QuipcFormat)
  target_include_directories(${backend}_cudnn SYSTEM PRIVATE ${QUIPC_SITE_PACKAGES}/include)
  quipc_link_cuda(${backend}_cudnn ${cuda})
  quipc_link_wheel(${backend}_cudnn nvidia/cudnn)

  add_library(${backend} MODULE
    Arguments.cpp Channels.cpp Choices.cpp Communicators.cpp Context.cpp CudaBackend.cpp CudnnLibrary.cpp
    Driver.cpp Edges.cpp Graph.cpp HostSegments.cpp InputRing.cpp Kernels.cpp Lane.cpp MatmulLibrary.cpp
    PartBuilder.cpp PlainAttention.cpp ReplaceNodes.cpp Run.cpp ServiceKernels.cpp Support.cpp Tuning.cpp)
  target_link_libraries(${backend} PRIVATE ${backend}_cudnn QuipcLinks QuipcTarget ${CMAKE_DL_LIBS})

  # cuDNN opens NVRTC by name, and finds the wheel's copy only if that is loaded.
  target_link_options(${backend} PRIVATE LINKER:--no-as-needed)
  quipc_link_cuda(${backend} ${cuda} cudart cublasLt nvrtc)
  quipc_link_wheel(${backend} nvidia/cudnn libcudnn.so.9)

  # NCCL is opened by name when there are several ranks.
  quipc_link_wheel(${backend} nvidia/nccl)
  foreach(path BUILD_RPATH INSTALL_RPATH)
    set_property(TARGET ${backend} APPEND PROPERTY ${path} ${QUIPC_SITE_PACKAGES}/nvidia/nccl/lib)
  endforeach()
  quipc_add_own_code(${backend} ${cuda})
endfunction()

quipc_cuda_backend(quipc_cuda 13)
quipc_cuda_backend(quipc_cuda12 12)
