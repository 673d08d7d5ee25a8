//===- ChannelsLast.h - Spares convolutions their transposes ----*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_CHANNELSLAST_H
#define QUIPC_LIB_IMPORT_CHANNELSLAST_H

#include "mlir/IR/Block.h"

namespace quipc::importer {

/// A tensor in memory is row-major, so one that is computed from the transpose
/// of a convolution would be stored channels-first. This moves such transposes
/// past the ops that use them, until they meet their inverse before the next
/// convolution. `sources` are the channels-last values.
void keepChannelsLast(mlir::Block &block,
                      const llvm::DenseSet<mlir::Value> &sources);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_CHANNELSLAST_H
