# Finds MLIR, and defines quipc_compiler_library() for everything built on it.

find_package(MLIR REQUIRED CONFIG)
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "quipc needs MLIR 22, but ${MLIR_DIR} is ${LLVM_PACKAGE_VERSION}")
endif()

# Packaged MLIR archives depend on the shared libLLVM. Depend on its static parts
# instead, so that the tools run on machines without LLVM.
foreach(library IN LISTS MLIR_EXPORTED_TARGETS)
  get_target_property(dependencies ${library} INTERFACE_LINK_LIBRARIES)
  if(dependencies)
    list(TRANSFORM dependencies REPLACE "^LLVM$" "LLVMSupport;LLVMRemarks")
    set_target_properties(${library} PROPERTIES INTERFACE_LINK_LIBRARIES "${dependencies}")
  endif()
endforeach()
add_link_options(LINKER:--as-needed)

# Every file parses MLIR's core headers, so all share one precompiled copy.
add_library(QuipcPrecompiled OBJECT ${CMAKE_CURRENT_LIST_DIR}/Precompiled.cpp)
target_precompile_headers(QuipcPrecompiled PRIVATE ${CMAKE_CURRENT_LIST_DIR}/Precompiled.h)
add_library(QuipcCompilerFlags INTERFACE)
target_include_directories(QuipcCompilerFlags SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
target_include_directories(QuipcCompilerFlags INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(QuipcCompilerFlags SYSTEM INTERFACE ${PROJECT_BINARY_DIR})
# -O1: MLIR's own archives do most of the work, and -O2 doubles the build time.
target_compile_options(QuipcCompilerFlags INTERFACE -O1 -fno-exceptions -fno-pie
  "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
target_link_options(QuipcCompilerFlags INTERFACE -no-pie)
target_link_libraries(QuipcPrecompiled PRIVATE QuipcCompilerFlags)

# quipc_compiler_library(Name sources... LINK libraries... [GENERATED targets...])
function(quipc_compiler_library name)
  cmake_parse_arguments(ARG "" "" "LINK;GENERATED" ${ARGN})
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC QuipcCompilerFlags ${ARG_LINK})
  target_precompile_headers(${name} REUSE_FROM QuipcPrecompiled)
  if(ARG_GENERATED)
    add_dependencies(${name} ${ARG_GENERATED})
  endif()
endfunction()

# quipc_tablegen(Target input.td output.inc "flags" [output.inc "flags"]...)
# Outputs land in the build tree at the input's own path.
function(quipc_tablegen name input)
  cmake_path(ABSOLUTE_PATH input NORMALIZE)
  cmake_path(RELATIVE_PATH input BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative)
  cmake_path(GET relative PARENT_PATH folder)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  while(ARGN)
    list(POP_FRONT ARGN file flags)
    separate_arguments(flags)
    set(output ${PROJECT_BINARY_DIR}/${folder}/${file})
    add_custom_command(OUTPUT ${output} DEPFILE ${output}.d DEPENDS ${input}
      COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-tblgen ${flags} ${includes} -I${PROJECT_SOURCE_DIR}
              ${input} -o ${output} -d ${output}.d --write-if-changed)
    list(APPEND outputs ${output})
  endwhile()
  add_custom_target(${name} DEPENDS ${outputs})
endfunction()
