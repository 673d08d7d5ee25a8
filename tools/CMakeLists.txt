add_executable(quipc
  quipc/quipc.cpp quipc/Cards.cpp quipc/Compile.cpp quipc/Diagnostics.cpp quipc/Inspect.cpp quipc/Ops.cpp
  quipc/TrainingFlags.cpp)
target_link_libraries(quipc PRIVATE QuipcImport QuipcInspect QuipcLibrary QuipcPipeline)

add_executable(quipc-opt quipc-opt/quipc-opt.cpp)
target_link_libraries(quipc-opt PRIVATE QuipcPipeline MLIROptLib)

foreach(tool quipc quipc-opt)
  target_precompile_headers(${tool} REUSE_FROM QuipcPrecompiled)
endforeach()
