# Compiles the runtime's own kernels with a back end's NVRTC, and makes `findOwnCode` know them by name.

macro(quipc_own_code name source architecture)
  add_custom_command(OUTPUT ${backend}/${name}.inc
    COMMAND ${CMAKE_COMMAND} -E env ASAN_OPTIONS=detect_leaks=0 $<TARGET_FILE:${backend}-compile-kernels>
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${backend}/${name}.inc ${architecture}
    DEPENDS ${backend}-compile-kernels ${CMAKE_CURRENT_SOURCE_DIR}/${source}
            PlainAttentionArguments.h ServiceArguments.h ../links/Copy.h ../links/Protocol.h
    VERBATIM)
  target_sources(${backend} PRIVATE ${backend}/${name}.inc)
  string(APPEND own_code_arrays "alignas(16) static const unsigned char ${name}[] = {\n#include \"${name}.inc\"\n};\n")
  string(APPEND own_code_entries "{\"${name}\", ${name}}, ")
endmacro()

function(quipc_add_own_code backend cuda)
  add_executable(${backend}-compile-kernels CompileKernels.cpp)
  set_target_properties(${backend}-compile-kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  quipc_link_cuda(${backend}-compile-kernels ${cuda} nvrtc)

  # A driver reads no PTX that is newer than itself. Those of later cards are new enough.
  foreach(architecture sm_80 sm_90 compute_80)
    quipc_own_code(services_${architecture} ServiceKernels.cu ${architecture})
    quipc_own_code(plain_attention_${architecture} PlainAttention.cu ${architecture})
  endforeach()

  configure_file(OwnCode.cpp.in ${backend}/OwnCode.cpp @ONLY)
  target_sources(${backend} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${backend}/OwnCode.cpp)
endfunction()
