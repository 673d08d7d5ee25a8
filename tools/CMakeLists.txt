add_executable(quipc
  quipc/quipc.cpp quipc/Cards.cpp quipc/Compile.cpp quipc/Diagnostics.cpp quipc/Inspect.cpp quipc/Ops.cpp
  quipc/TrainingFlags.cpp)
target_link_libraries(quipc PRIVATE QuipcImport QuipcInspect QuipcLibrary QuipcPipeline)
set_source_files_properties(quipc/quipc.cpp PROPERTIES COMPILE_DEFINITIONS QUIPC_VERSION="${PROJECT_VERSION}")

add_executable(quipc-opt quipc-opt/quipc-opt.cpp)
target_link_libraries(quipc-opt PRIVATE QuipcPipeline MLIROptLib)

add_executable(quipc-stock quipc-stock/quipc-stock.cpp)
target_link_libraries(quipc-stock PRIVATE QuipcProviders)
set_target_properties(quipc-stock PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# A build without the runtime may have no NVRTC.
if(QUIPC_BUILD_RUNTIME)
  set(stock ${PROJECT_BINARY_DIR}/lib/kernels)
  add_custom_command(OUTPUT stock.stamp DEPENDS quipc-stock
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${stock}
    COMMAND ${CMAKE_COMMAND} -E env ASAN_OPTIONS=detect_leaks=0 $<TARGET_FILE:quipc-stock>
            ${QUIPC_SITE_PACKAGES}/nvidia/cu13/lib/libnvrtc.so.13 ${stock}
    COMMAND ${CMAKE_COMMAND} -E touch stock.stamp
    VERBATIM)
  add_custom_target(quipc-stock-kernels ALL DEPENDS stock.stamp)
endif()

foreach(tool quipc quipc-opt quipc-stock)
  target_precompile_headers(${tool} REUSE_FROM QuipcPrecompiled)
endforeach()
