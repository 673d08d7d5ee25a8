find_program(FLATC flatc REQUIRED)
set(schema ${PROJECT_SOURCE_DIR}/include/quipc/Format/Artifact.fbs)
set(generated ${PROJECT_BINARY_DIR}/include/quipc/Format)
add_custom_command(OUTPUT ${generated}/Artifact_generated.h DEPENDS ${schema}
  COMMAND ${FLATC} --cpp --scoped-enums --gen-object-api -o ${generated} ${schema})

# The schema as data. This writes another Artifact_generated.h, so it has a folder of its own.
add_custom_command(OUTPUT ${generated}/schema/Artifact_bfbs_generated.h DEPENDS ${schema}
  COMMAND ${FLATC} --cpp --binary --schema --bfbs-gen-embed -o ${generated}/schema ${schema})

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(QuipcFormat STATIC File.cpp Layout.cpp Operands.cpp Verifier.cpp VerifyCommands.cpp VerifyLaunch.cpp
  Version1.cpp
  ${generated}/Artifact_generated.h ${generated}/schema/Artifact_bfbs_generated.h)
target_include_directories(QuipcFormat SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_options(QuipcFormat PRIVATE -O2)

find_package(nlohmann_json REQUIRED GLOBAL)
add_library(QuipcSafetensors STATIC Safetensors.cpp)
target_link_libraries(QuipcSafetensors PUBLIC nlohmann_json::nlohmann_json)
