# Picks the tools for a first configuration, where the user names none. pip and
# scripts/setup both rely on it, so both build the same code.

if(NOT DEFINED CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  find_program(QUIPC_CLANG clang++-22)
  find_program(QUIPC_LLD ld.lld-22)
  if(QUIPC_CLANG)
    set(CMAKE_C_COMPILER clang-22 CACHE STRING "")
    set(CMAKE_CXX_COMPILER clang++-22 CACHE STRING "")
    if(QUIPC_LLD)
      foreach(kind EXE SHARED MODULE)
        set(CMAKE_${kind}_LINKER_FLAGS_INIT -fuse-ld=lld-22)
      endforeach()
    endif()
  endif()
endif()

find_program(QUIPC_CCACHE ccache)
if(QUIPC_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER AND NOT DEFINED ENV{CMAKE_CXX_COMPILER_LAUNCHER})
  # Precompiled headers need this sloppiness, and the base folder lets checkouts share results.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${CMAKE_CURRENT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${QUIPC_CCACHE})
endif()

find_program(QUIPC_LLVM_CONFIG NAMES llvm-config-22 llvm-config)
if(QUIPC_LLVM_CONFIG AND NOT MLIR_DIR AND NOT DEFINED ENV{MLIR_DIR})
  execute_process(COMMAND ${QUIPC_LLVM_CONFIG} --libdir OUTPUT_VARIABLE libdir OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(MLIR_DIR ${libdir}/cmake/mlir CACHE PATH "The folder that holds MLIRConfig.cmake")
endif()

# pip installs the build's requirements apart from the environment, which may hold other versions or only some.
if(SKBUILD)
  execute_process(COMMAND_ERROR_IS_FATAL ANY OUTPUT_VARIABLE requirements COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; print(m.distribution('nvidia-cudnn-frontend').locate_file(''), end='')")
  set(QUIPC_SITE_PACKAGES ${requirements} CACHE PATH "The folder that holds NVIDIA's and OpenBLAS's wheels")
  set(QUIPC_CUDA12_PACKAGES ${requirements} CACHE PATH "")
endif()
set(QUIPC_CUDA12_PACKAGES ${CMAKE_CURRENT_SOURCE_DIR}/.venv/cuda12-packages CACHE PATH
  "The folder that holds CUDA 12's wheels")
