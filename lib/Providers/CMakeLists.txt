# Passes need only the interface, so a new provider rebuilds none of them.
quipc_compiler_library(QuipcProviderInterface Providers.cpp LINK ExecDialect)

quipc_compiler_library(QuipcProviders
  Addresses.cpp Alignment.cpp Attention.cpp AttentionLaunches.cpp AttentionSource.cpp Blas.cpp Dnn.cpp Fp8Operands.cpp
  Grouped.cpp GroupedTensors.cpp HopperGemm.cpp HopperGrouped.cpp KernelArguments.cpp Recurrence.cpp SelectKernels.cpp
  Sort.cpp Tensors.cpp
  LINK QuipcCodegen QuipcFormat QuipcPassBase QuipcProviderInterface)
