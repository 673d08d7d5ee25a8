quipc_tablegen(ExampleGenerated Example.td
  ExampleDialect.h.inc -gen-dialect-decls ExampleDialect.cpp.inc -gen-dialect-defs
  Example.h.inc -gen-op-decls Example.cpp.inc -gen-op-defs)

add_executable(quipc-example Example.cpp Provider.cpp quipc-example.cpp)
target_link_libraries(quipc-example PRIVATE QuipcPipeline MLIRParser)
target_precompile_headers(quipc-example REUSE_FROM QuipcPrecompiled)
add_dependencies(quipc-example ExampleGenerated)
