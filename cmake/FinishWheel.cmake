# Runs after installation, and fits the tree for its place in a wheel: site-packages/quipc/_native.

cmake_policy(VERSION 3.24)
file(GLOB binaries ${CMAKE_INSTALL_PREFIX}/bin/* ${CMAKE_INSTALL_PREFIX}/lib/*.so)

# Only machines with LLVM have its OpenMP runtime.
file(GET_RUNTIME_DEPENDENCIES MODULES ${CMAKE_INSTALL_PREFIX}/lib/libquipc_cpu.so
  PRE_INCLUDE_REGEXES "^libomp" PRE_EXCLUDE_REGEXES ".*" RESOLVED_DEPENDENCIES_VAR bundled)
foreach(library IN LISTS bundled)
  cmake_path(GET library FILENAME name)
  file(COPY_FILE ${library} ${CMAKE_INSTALL_PREFIX}/lib/${name})
endforeach()

# The licences of what is linked in or bundled, where Debian's packages keep them.
foreach(package libmlir-22-dev llvm-22-dev libomp-22-dev libzstd-dev zlib1g-dev libminizip-dev
                libflatbuffers-dev libdlpack-dev nlohmann-json3-dev libxxhash-dev)
  if(EXISTS /usr/share/doc/${package}/copyright)
    file(INSTALL /usr/share/doc/${package}/copyright DESTINATION ${CMAKE_INSTALL_PREFIX}/licenses/${package}
      FOLLOW_SYMLINK_CHAIN)
  else()
    message(WARNING "The wheel lacks the licence of ${package}: add it before passing the wheel on")
  endif()
endforeach()

# The other wheels will lie beside this one, not where they were during the build.
foreach(binary IN LISTS binaries)
  unset(folders)
  file(READ_ELF ${binary} RUNPATH folders)
  list(TRANSFORM folders REPLACE "^/.*-packages/" "$ORIGIN/../../../")
  list(FILTER folders INCLUDE REGEX "^[$]ORIGIN")
  list(JOIN folders ":" path)
  if(path)
    file(RPATH_SET FILE ${binary} NEW_RPATH ${path})
  endif()
endforeach()
