//===- QuantOps.cpp - The quip ops of quantized layers --------------------===//

#include "dialects/Quip/QuantOps.h"
#include "dialects/Quip/Codecs.h"
#include "dialects/Quip/HadamardMatrix.h"

using namespace mlir;
using namespace quipc::quip;

#define GET_OP_CLASSES
#include "dialects/Quip/QuantOps.cpp.inc"

LogicalResult DecodeOp::verify() {
  if (rankOf(*this) != 2)
    return emitOpError("must give a matrix");
  Encoding encoding = {getCodec(), getParts().getTypes(), shapeOf(*this)[0],
                       shapeOf(*this)[1], getNumbers()};
  if (std::optional<std::string> defect = findDefect(encoding))
    return emitOpError() << "cannot decode: " << *defect;
  return success();
}

LogicalResult HadamardOp::verify() {
  if (rankOf(*this) == 0 || !getFactorOrder(shapeOf(*this).back()))
    return emitOpError() << "needs rows whose length is " << kHadamardSizes;
  return success();
}
