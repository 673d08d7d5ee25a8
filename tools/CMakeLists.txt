add_executable(quipc quipc/quipc.cpp quipc/Diagnostics.cpp)
target_link_libraries(quipc PRIVATE QuipcImport QuipcPipeline)

add_executable(quipc-opt quipc-opt/quipc-opt.cpp)
target_link_libraries(quipc-opt PRIVATE QuipcPipeline MLIROptLib)

foreach(tool quipc quipc-opt)
  target_precompile_headers(${tool} REUSE_FROM QuipcPrecompiled)
endforeach()
