# The CPU target's speed and a step's overhead must not depend on the build type.
add_compile_options(-O2)
add_link_options(LINKER:--no-undefined)
include_directories(.)
find_package(Threads REQUIRED)

# Wheels ship their libraries under the soname alone. Linking by that name lets the
# loader use the copies that PyTorch has already loaded.
function(quipc_link_wheel target folder)
  cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY ${QUIPC_SITE_PACKAGES})
  target_include_directories(${target} SYSTEM PRIVATE ${folder}/include)
  foreach(soname ${ARGN})
    set(library ${folder}/lib/${soname})
    if(NOT EXISTS ${library})
      message(FATAL_ERROR "${library} is missing: install the packages that scripts/setup does, and "
                          "set QUIPC_SITE_PACKAGES and QUIPC_CUDA12_PACKAGES to their folders")
    endif()
    target_link_libraries(${target} PRIVATE ${library})
  endforeach()
endfunction()

# Gives a target the headers of CUDA 12 or 13, and links these of its libraries.
function(quipc_link_cuda target major)
  set(libraries cudart cublasLt nvrtc compiler)
  set(cuda12_wheels cuda_runtime cublas cuda_nvrtc cuda_nvcc)
  foreach(library wheel IN ZIP_LISTS libraries cuda12_wheels)
    set(folder nvidia/cu13)
    if(major EQUAL 12)
      set(folder ${QUIPC_CUDA12_PACKAGES}/nvidia/${wheel})
    endif()
    quipc_link_wheel(${target} ${folder})
    if(library IN_LIST ARGN)
      quipc_link_wheel(${target} ${folder} lib${library}.so.${major})
    endif()
  endforeach()
endfunction()

add_subdirectory(links)
add_subdirectory(core)
add_subdirectory(storage)
add_subdirectory(cpu)
add_subdirectory(cuda)

find_package(GTest)
if(GTest_FOUND)
  add_subdirectory(${PROJECT_SOURCE_DIR}/test/runtime tests)
  add_subdirectory(${PROJECT_SOURCE_DIR}/test/cards cards)
endif()
