quipc_tablegen(QuipcPassesGenerated ../include/quipc/Passes.td Passes.h.inc "-gen-pass-decls -name Quipc")
add_library(QuipcPassBase INTERFACE)
target_link_libraries(QuipcPassBase INTERFACE MLIRFuncDialect MLIRPass QuipcSupport)
add_dependencies(QuipcPassBase QuipcPassesGenerated)

# Format and Target are added by the top level, because the runtime needs them without MLIR.
foreach(folder Support Analysis Codegen Providers Optimizers Import Transforms Attention Autodiff Sharding Training
               Partition Products Fusion Lowering Memory Pipeline Inspect Library)
  add_subdirectory(${folder})
endforeach()
