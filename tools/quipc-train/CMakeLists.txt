# Part of the runtime: it needs no LLVM to build or to run.
add_executable(quipc-train Batches.cpp Log.cpp Options.cpp quipc-train.cpp)
target_link_libraries(quipc-train PRIVATE QuipcFiles quipc_runtime)
