//===- QuipDialect.cpp - Registration and syntax of the quip dialect ------===//

#include "dialects/Quip/AlignmentOps.h"
#include "dialects/Quip/FixedPointOps.h"
#include "dialects/Quip/Fp8Ops.h"
#include "dialects/Quip/GroupedOps.h"
#include "dialects/Quip/QuantOps.h"
#include "dialects/Quip/RecurrenceOps.h"
#include "dialects/Quip/ShardOps.h"
#include "dialects/Quip/SortOps.h"

using namespace mlir;
using namespace quipc::quip;

#include "dialects/Quip/Interfaces.cpp.inc"
#include "dialects/Quip/QuipDialect.cpp.inc"
#include "dialects/Quip/QuipEnums.cpp.inc"

static ParseResult parseLevels(OpAsmParser &parser, ArrayAttr &levels) {
  SmallVector<Attribute> parsed;
  auto parseLevel = [&]() -> ParseResult {
    StringRef keyword;
    if (parser.parseKeyword(&keyword))
      return failure();
    std::optional<Level> level = symbolizeLevel(keyword);
    if (!level)
      return parser.emitError(parser.getCurrentLocation(),
                              "expected element, row or column");
    parsed.push_back(LevelAttr::get(parser.getContext(), *level));
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseLevel))
    return failure();
  levels = parser.getBuilder().getArrayAttr(parsed);
  return success();
}

static void printLevels(OpAsmPrinter &printer, Operation *, ArrayAttr levels) {
  printer << '[';
  llvm::interleaveComma(
      levels.getAsRange<LevelAttr>(), printer,
      [&](LevelAttr level) { printer << stringifyLevel(level.getValue()); });
  printer << ']';
}

#define GET_OP_CLASSES
#include "dialects/Quip/QuipOps.cpp.inc"

void QuipDialect::initialize() {
  addOwnAttributes();
  addOperations<
#define GET_OP_LIST
#include "dialects/Quip/QuipOps.cpp.inc"
      >();
  addOperations<DecodeOp, HadamardOp>();
  addOperations<GroupedMatmulOp, GroupedOuterOp, LiveRowsOp, SortRowsOp>();
  addOperations<AllGatherOp, ReduceScatterOp>();
  addOperations<RecurrenceBackwardOp, RecurrenceOp, SumAlignmentsOp>();
  addOperations<ArgsortOp>();
  addOperations<ByteOp, FixedMatmulOp>();
  addOperations<
#define GET_OP_LIST
#include "dialects/Quip/Fp8Ops.cpp.inc"
      >();
}

void StateOp::build(OpBuilder &builder, OperationState &state, StringRef name,
                    Role role, RankedTensorType type) {
  auto &properties = state.getOrAddProperties<Properties>();
  properties.sym_name = builder.getStringAttr(name);
  properties.role = RoleAttr::get(builder.getContext(), role);
  properties.type = TypeAttr::get(type);
}

Operation *QuipDialect::materializeConstant(OpBuilder &builder, Attribute value,
                                            Type, Location location) {
  return ConstantOp::create(builder, location, cast<ElementsAttr>(value));
}
