find_program(FLATC flatc REQUIRED)
set(schema ${PROJECT_SOURCE_DIR}/include/quipc/Format/Artifact.fbs)
set(generated ${PROJECT_BINARY_DIR}/include/quipc/Format)
add_custom_command(OUTPUT ${generated}/Artifact_generated.h DEPENDS ${schema}
  COMMAND ${FLATC} --cpp --scoped-enums --gen-object-api -o ${generated} ${schema})

add_library(QuipcFormat STATIC Layout.cpp Verifier.cpp VerifyCommands.cpp
  ${generated}/Artifact_generated.h)
target_compile_options(QuipcFormat PRIVATE -O2)
