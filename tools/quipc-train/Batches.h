// The batches in a safetensors file, read one at a time.

#ifndef QUIPC_TOOLS_QUIPC_TRAIN_BATCHES_H
#define QUIPC_TOOLS_QUIPC_TRAIN_BATCHES_H

#include "storage/File.h"

namespace quipc::train {

class Batches {
public:
  /// Finds the first variant of the program `kind` whose inputs the file fits.
  Batches(const std::string &path, const quipc_artifact *artifact,
          const std::string &kind);

  const std::string &getProgram() const { return program; }
  uint64_t getCount() const { return count; }
  /// Valid until the next call. After the last batch comes the first.
  std::vector<quipc_input> read(uint64_t index);

private:
  /// Returns why the file does not fit, if it does not.
  std::optional<std::string> bind(const quipc_artifact *artifact,
                                  const std::string &variant);

  struct Input {
    uint64_t offset;
    std::string batch;
  };

  storage::InputFile file;
  safetensors::Header header;
  std::string program;
  uint64_t count = 0;
  std::vector<Input> inputs;
};

} // namespace quipc::train

#endif // QUIPC_TOOLS_QUIPC_TRAIN_BATCHES_H
