// An input of the importer's fuzzer is a zip file, or else a JSON object of an
// archive's files. Changed bytes would seldom get past a zip's checksums and
// the JSON parser, so the second kind is changed as a tree.

#ifndef QUIPC_TEST_FUZZ_ARCHIVEMUTATOR_H
#define QUIPC_TEST_FUZZ_ARCHIVEMUTATOR_H

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"

#include <string>

namespace quipc::fuzz {

/// Gives the path of a file in memory, which the next call overwrites.
const std::string &writeArchive(llvm::StringRef input);

/// Empty if the input is not JSON.
std::string mutateTree(llvm::StringRef input, unsigned seed);

} // namespace quipc::fuzz

#endif // QUIPC_TEST_FUZZ_ARCHIVEMUTATOR_H
