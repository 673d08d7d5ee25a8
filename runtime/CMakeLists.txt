# The CPU target's speed and a step's overhead must not depend on the build type.
add_compile_options(-O2)
add_link_options(LINKER:--no-undefined)
include_directories(.)
find_package(Threads REQUIRED)

# Wheels ship their libraries under the soname alone. Linking by that name lets the
# loader use the copies that PyTorch has already loaded.
function(quipc_link_wheel target folder)
  target_include_directories(${target} SYSTEM PRIVATE ${QUIPC_SITE_PACKAGES}/${folder}/include)
  foreach(soname ${ARGN})
    set(library ${QUIPC_SITE_PACKAGES}/${folder}/lib/${soname})
    if(NOT EXISTS ${library})
      message(FATAL_ERROR "${library} is missing: install the Python dependencies and "
                          "set QUIPC_SITE_PACKAGES to their site-packages folder")
    endif()
    target_link_libraries(${target} PRIVATE ${library})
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
endif()
