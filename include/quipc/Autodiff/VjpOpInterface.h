//===- VjpOpInterface.h - An op's derivative --------------------*- C++ -*-===//

#ifndef QUIPC_AUTODIFF_VJPOPINTERFACE_H
#define QUIPC_AUTODIFF_VJPOPINTERFACE_H

#include "dialects/Quip/TensorBuilder.h"

#include "quipc/Autodiff/VjpOpInterface.h.inc"

#endif // QUIPC_AUTODIFF_VJPOPINTERFACE_H
