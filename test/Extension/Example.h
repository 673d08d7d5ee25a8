//===- Example.h - An op from outside the compiler --------------*- C++ -*-===//

#ifndef QUIPC_TEST_EXTENSION_EXAMPLE_H
#define QUIPC_TEST_EXTENSION_EXAMPLE_H

#include "quipc/Autodiff/VjpOpInterface.h"

#include "test/Extension/ExampleDialect.h.inc"

#define GET_OP_CLASSES
#include "test/Extension/Example.h.inc"

namespace example {

/// As "example", and a faulty one as "rogue".
void registerProvider(mlir::DialectRegistry &registry);

} // namespace example

#endif // QUIPC_TEST_EXTENSION_EXAMPLE_H
