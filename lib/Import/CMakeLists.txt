find_path(MINIZIP_INCLUDE_DIR minizip/unzip.h REQUIRED)
find_library(MINIZIP_LIBRARY NAMES libminizip.a minizip REQUIRED)
find_library(MINIZIP_ZLIB_LIBRARY NAMES libz.a z REQUIRED)

quipc_compiler_library(QuipcImport
  Archive.cpp
  Call.cpp
  ChannelsLast.cpp
  ExportedProgram.cpp
  GraphImporter.cpp
  Import.cpp
  Memory.cpp
  OpTable.cpp
  Ops/Activations.cpp
  Ops/Arithmetic.cpp
  Ops/Checks.cpp
  Ops/Convolutions.cpp
  Ops/CustomGradients.cpp
  Ops/Experts.cpp
  Ops/Factories.cpp
  Ops/Formulas.cpp
  Ops/Indexing.cpp
  Ops/Layers.cpp
  Ops/Losses.cpp
  Ops/Normalization.cpp
  Ops/Pooling.cpp
  Ops/Products.cpp
  Ops/Quantization.cpp
  Ops/Random.cpp
  Ops/Rearrangements.cpp
  Ops/Recurrences.cpp
  Ops/Reductions.cpp
  Ops/Resampling.cpp
  Ops/Scans.cpp
  Ops/Special.cpp
  Ops/Views.cpp
  Ops/Windows.cpp
  Rules.cpp
  StoredTensors.cpp
  Zip.cpp
  LINK QuipcAnalysis QuipcOptimizers ${MINIZIP_LIBRARY} ${MINIZIP_ZLIB_LIBRARY})
target_include_directories(QuipcImport PRIVATE .)
target_include_directories(QuipcImport SYSTEM PRIVATE ${MINIZIP_INCLUDE_DIR})
