add_executable(quipc
  quipc/quipc.cpp quipc/Cards.cpp quipc/Compile.cpp quipc/Diagnostics.cpp quipc/Inspect.cpp quipc/Ops.cpp
  quipc/TrainingFlags.cpp)
target_link_libraries(quipc PRIVATE QuipcImport QuipcInspect QuipcLibrary QuipcPipeline)
set_source_files_properties(quipc/quipc.cpp PROPERTIES COMPILE_DEFINITIONS QUIPC_VERSION="${PROJECT_VERSION}")

add_executable(quipc-opt quipc-opt/quipc-opt.cpp)
target_link_libraries(quipc-opt PRIVATE QuipcPipeline MLIROptLib)

foreach(tool quipc quipc-opt)
  target_precompile_headers(${tool} REUSE_FROM QuipcPrecompiled)
endforeach()
