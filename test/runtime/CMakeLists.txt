add_library(quipc-test-kernels MODULE Kernels.cpp)
set_target_properties(quipc-test-kernels PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(quipc-runtime-tests
  AttentionTest.cpp Fixture.cpp MatmulTest.cpp TrainerTest.cpp VerifierTest.cpp)
target_compile_definitions(quipc-runtime-tests PRIVATE
  QUIPC_TEST_KERNELS="$<TARGET_FILE:quipc-test-kernels>")
# These take longer to optimize than to run.
set_source_files_properties(TrainerTest.cpp VerifierTest.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_include_directories(quipc-runtime-tests SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(quipc-runtime-tests PRIVATE quipc_runtime QuipcFormat GTest::gtest_main)
add_dependencies(quipc-runtime-tests quipc-test-kernels quipc_cpu quipc_cuda)
