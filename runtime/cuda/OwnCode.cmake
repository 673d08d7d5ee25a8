# Compiles the runtime's own kernels, and makes `findOwnCode` know them by name.

add_executable(quipc-compile-kernels CompileKernels.cpp)
set_target_properties(quipc-compile-kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
quipc_link_wheel(quipc-compile-kernels nvidia/cu13 libnvrtc.so.13)
file(GLOB kernel_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/*.h)

macro(quipc_own_code name source architecture)
  add_custom_command(OUTPUT ${name}.inc
    COMMAND ${CMAKE_COMMAND} -E env ASAN_OPTIONS=detect_leaks=0 $<TARGET_FILE:quipc-compile-kernels>
            ${PROJECT_SOURCE_DIR}/${source} ${name}.inc ${architecture} ${ARGN}
    DEPENDS quipc-compile-kernels ${PROJECT_SOURCE_DIR}/${source} ${kernel_headers} ../links/Protocol.h
    VERBATIM)
  target_sources(quipc_cuda PRIVATE ${name}.inc)
  string(APPEND own_code_arrays "alignas(16) static const unsigned char ${name}[] = {\n#include \"${name}.inc\"\n};\n")
  string(APPEND own_code_entries "{\"${name}\", ${name}}, ")
endmacro()

quipc_own_code(services runtime/cuda/ServiceKernels.cu compute_80)
foreach(type F16 BF16)
  string(COMPARE EQUAL ${type} BF16 is_bf16)
  foreach(along Depth Width)
    quipc_own_code(products_${type}_${along} kernels/Products.cu sm_90a -DQUIPC_BF16=${is_bf16} -DQUIPC_RHS=${along})
  endforeach()
  foreach(size 64 128)
    foreach(has_bias 0 1)
      quipc_own_code(attention_${type}_${size}_${has_bias} kernels/Attention.cu sm_90a
        -DQUIPC_BF16=${is_bf16} -DQUIPC_HEAD_SIZE=${size} -DQUIPC_BIAS=${has_bias})
    endforeach()
  endforeach()
endforeach()

configure_file(OwnCode.cpp.in OwnCode.cpp @ONLY)
target_sources(quipc_cuda PRIVATE OwnCode.cpp)
