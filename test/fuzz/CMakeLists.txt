# libFuzzer targets, which scripts/fuzz builds and runs. Each compiles the code that it tests
# once more, under ASan and UBSan, and links the rest as it is.

# Tools that read the compilation database expect each source once, and built.
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)

function(quipc_fuzzer name)
  add_executable(${name} ${ARGN})
  target_compile_options(${name} PRIVATE ${sanitizers} -gline-tables-only)
  target_link_options(${name} PRIVATE ${sanitizers})
endfunction()

function(quipc_sources_of target result)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(TRANSFORM sources PREPEND ${folder}/)
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

quipc_sources_of(QuipcFormat sources)
quipc_fuzzer(quipc-fuzz-artifact ArtifactFuzzer.cpp ${sources})
add_dependencies(quipc-fuzz-artifact QuipcFormat)
target_compile_options(quipc-fuzz-artifact PRIVATE -O1)

quipc_sources_of(QuipcSafetensors sources)
quipc_fuzzer(quipc-fuzz-safetensors SafetensorsFuzzer.cpp ${sources})
target_link_libraries(quipc-fuzz-safetensors PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(quipc-fuzz-safetensors PRIVATE -O1)

if(QUIPC_BUILD_COMPILER)
  # The mutator is not under test.
  quipc_compiler_library(QuipcArchiveMutator ArchiveMutator.cpp)
  quipc_sources_of(QuipcImport sources)
  quipc_fuzzer(quipc-fuzz-importer ImporterFuzzer.cpp ${sources})
  target_include_directories(quipc-fuzz-importer PRIVATE ${PROJECT_SOURCE_DIR}/lib/Import)
  target_link_libraries(quipc-fuzz-importer PRIVATE QuipcArchiveMutator QuipcImport)
  target_precompile_headers(quipc-fuzz-importer PRIVATE ${PROJECT_SOURCE_DIR}/cmake/Precompiled.h)
  # Optimizing takes several times as long. An interface's options come after the compiler's own -O1.
  add_library(QuipcUnoptimized INTERFACE)
  target_compile_options(QuipcUnoptimized INTERFACE -O0)
  target_link_libraries(quipc-fuzz-importer PRIVATE QuipcUnoptimized)
endif()
