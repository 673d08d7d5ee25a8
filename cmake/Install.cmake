# What `cmake --install` copies. The tools find the rest from their own place, so
# the folders have fixed names, the same as in the build tree.

# All that is installed, without the tests.
add_custom_target(quipc-product)

if(QUIPC_BUILD_COMPILER)
  add_dependencies(quipc-product quipc)
  install(TARGETS quipc RUNTIME DESTINATION bin)
endif()

if(TARGET quipc-stock-kernels)
  add_dependencies(quipc-product quipc-stock-kernels)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/kernels DESTINATION lib)
endif()

if(QUIPC_BUILD_RUNTIME)
  # The Python package reads these, so they change only when the library does.
  set(headers ${PROJECT_BINARY_DIR}/include/quipc/Runtime)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/quipc/Runtime/*.h)
  add_custom_command(OUTPUT ${headers}/quipc.h DEPENDS quipc_runtime ${sources}
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${headers}
    COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/include/quipc/Runtime ${headers})
  add_custom_target(quipc-headers ALL DEPENDS ${headers}/quipc.h)
  install(DIRECTORY include/quipc/Runtime DESTINATION include/quipc)

  # CMake would leave out the folders of wheels that lie within the checkout, as .venv's do.
  set(backends quipc_cpu quipc_cuda quipc_cuda12)
  foreach(backend IN LISTS backends)
    get_target_property(folders ${backend} LINK_LIBRARIES)
    list(FILTER folders INCLUDE REGEX "^/")
    list(TRANSFORM folders REPLACE "/[^/]*$" "")
    get_property(opened_by_name TARGET ${backend} PROPERTY BUILD_RPATH)
    set_property(TARGET ${backend} APPEND PROPERTY INSTALL_RPATH ${folders} ${opened_by_name})
  endforeach()

  set_target_properties(quipc_runtime PROPERTIES EXPORT_NAME runtime)
  install(TARGETS quipc_runtime EXPORT quipc LIBRARY DESTINATION lib INCLUDES DESTINATION include)
  install(TARGETS ${backends} quipc-train LIBRARY DESTINATION lib RUNTIME DESTINATION bin)
  add_dependencies(quipc-product quipc_runtime ${backends} quipc-headers quipc-train)
  file(GLOB frontend_licence ${QUIPC_SITE_PACKAGES}/nvidia_cudnn_frontend-*.dist-info/licenses/*)
  install(FILES ${frontend_licence} DESTINATION licenses/nvidia-cudnn-frontend)
  install(EXPORT quipc NAMESPACE quipc:: FILE quipcConfig.cmake DESTINATION lib/cmake/quipc)

  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(quipcConfigVersion.cmake COMPATIBILITY SameMajorVersion)
  install(FILES ${PROJECT_BINARY_DIR}/quipcConfigVersion.cmake DESTINATION lib/cmake/quipc)
endif()
