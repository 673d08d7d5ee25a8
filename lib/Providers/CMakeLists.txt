# Passes need only the interface, so a new provider rebuilds none of them.
quipc_compiler_library(QuipcProviderInterface Providers.cpp LINK ExecDialect)

quipc_compiler_library(QuipcProviders
  Addresses.cpp Blas.cpp Dnn.cpp HopperAttention.cpp HopperGemm.cpp KernelArguments.cpp SelectKernels.cpp Tensors.cpp
  Grouped.cpp GroupedTensors.cpp HopperGrouped.cpp
  LINK QuipcCodegen QuipcFormat QuipcPassBase QuipcProviderInterface)
