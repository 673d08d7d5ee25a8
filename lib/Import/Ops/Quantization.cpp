//===- Quantization.cpp - The custom ops of quantized layers --------------===//

#include "Ops/Formulas.h"

#include "dialects/Quip/Codecs.h"
#include "dialects/Quip/HadamardMatrix.h"
#include "dialects/Quip/QuantOps.h"

namespace quipc::importer {

static LogicalResult importDecode(Call &call) {
  Shape shape = {call.integer("rows"), call.integer("columns")};
  if (failed(call.expectShape(shape)))
    return failure();
  if (!isFloatType(call.dtype("dtype")))
    return call.error("it gives only floats");
  SmallVector<Value> parts = llvm::map_to_vector(
      call.tensors("parts"), [&](Tensor *part) { return call.read(part); });
  ArrayRef<double> numbers = call.numbers("numbers");
  if (std::optional<std::string> defect =
          findDefect({call.text("codec"), mlir::ValueRange(parts).getTypes(),
                      shape[0], shape[1], numbers}))
    return call.error(*defect);
  return call.give(call.b.create<DecodeOp>(
      mlir::RankedTensorType::get(shape, call.dtype("dtype")), parts,
      call.text("codec"), numbers));
}

static LogicalResult importHadamard(Call &call) {
  Value x = call.value("x");
  if (rankOf(x) == 0 || !getFactorOrder(shapeOf(x).back()))
    return call.error("the last dimension of " + describe(shapeOf(x)) +
                      " must be " + kHadamardSizes);
  return call.give(
      call.b.create<HadamardOp>(x.getType(), x, call.flag("transpose")));
}

void addQuantization(OpTable &table) {
  table.add("quipc::decode",
            "Tensors parts, String codec, Int rows, Int columns, "
            "Floats numbers, ScalarType dtype",
            importDecode);
  table.add("quipc::hadamard", "FloatTensor x, Bool transpose", importHadamard);
}

} // namespace quipc::importer
