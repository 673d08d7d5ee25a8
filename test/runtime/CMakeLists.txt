add_library(quipc-test-kernels MODULE Kernels.cpp)
set_target_properties(quipc-test-kernels PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_compile_definitions(QUIPC_TEST_KERNELS="$<TARGET_FILE:quipc-test-kernels>")

# These run in both programs: on real devices, and on the recording layer.
add_library(quipc-stage-tests OBJECT Fixture.cpp Pipeline.cpp RanksTest.cpp StagesTest.cpp)
target_link_libraries(quipc-stage-tests PUBLIC quipc_runtime QuipcFormat GTest::gtest)
quipc_link_cuda(quipc-stage-tests 13 cudart nvrtc)

add_executable(quipc-runtime-tests
  AttentionTest.cpp ConvolutionTest.cpp FileTest.cpp MatmulTest.cpp ShardsTest.cpp TrainerTest.cpp VerifierTest.cpp)
target_include_directories(quipc-runtime-tests SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(quipc-runtime-tests PRIVATE quipc-stage-tests GTest::gtest_main)

# It is linked before NVIDIA's libraries, and so takes the place of their functions. It bears NCCL's
# name, since the back end opens that library by name.
add_library(quipc-recording-cuda SHARED
  ../cards/Cubin.cpp recording/Kernels.cpp recording/Libraries.cpp recording/Runtime.cpp)
set_target_properties(quipc-recording-cuda PROPERTIES OUTPUT_NAME nccl SOVERSION 2
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/recording)
target_link_libraries(quipc-recording-cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
foreach(wheel cu13 cudnn nccl)
  quipc_link_wheel(quipc-recording-cuda nvidia/${wheel})
endforeach()

add_executable(quipc-recording-tests recording/ChoicesTest.cpp recording/RecordingTest.cpp)
target_link_libraries(quipc-recording-tests PRIVATE quipc-recording-cuda quipc-stage-tests)
quipc_link_wheel(quipc-recording-tests nvidia/cu13)

foreach(program quipc-runtime-tests quipc-recording-tests)
  add_dependencies(${program} quipc-test-kernels quipc_cpu quipc_cuda)
endforeach()

# These take longer to optimize than to run.
set_source_files_properties(Pipeline.cpp RanksTest.cpp ShardsTest.cpp StagesTest.cpp TrainerTest.cpp VerifierTest.cpp
  recording/ChoicesTest.cpp recording/Kernels.cpp recording/Libraries.cpp recording/RecordingTest.cpp
  recording/Runtime.cpp
  PROPERTIES COMPILE_OPTIONS -O0)
