//===- Annotations.cpp - The attributes of the quip dialect ---------------===//

#include "dialects/Quip/QuipOps.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::quip;

template <typename ItemT>
static FailureOr<SmallVector<ItemT>> parseList(AsmParser &parser) {
  SmallVector<ItemT> items;
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
        return parser.parseCustomAttributeWithFallback(items.emplace_back());
      }))
    return failure();
  return items;
}

#define GET_ATTRDEF_CLASSES
#include "dialects/Quip/QuipAttrs.cpp.inc"

void QuipDialect::addOwnAttributes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/Quip/QuipAttrs.cpp.inc"
      >();
}

template <typename Key>
static LogicalResult verifyAs(Key key, Operation *op, Attribute value) {
  if (!Key::fits(op))
    return op->emitOpError() << "cannot have " << key.name;
  if (!Key::fits(value))
    return op->emitOpError() << "has a value of another type for " << key.name;
  return success();
}

LogicalResult quip::verifyAnnotation(Operation *op, NamedAttribute attribute) {
#define ANNOTATION(constant, ...)                                              \
  if (attribute.getName() == (constant).name)                                  \
    return verifyAs(constant, op, attribute.getValue());
#include "dialects/Quip/Annotations.def"
  return op->emitOpError() << "has the unknown annotation "
                           << attribute.getName().getValue();
}

LogicalResult QuipDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute attribute) {
  return verifyAnnotation(op, attribute);
}

LogicalResult TargetAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 StringRef card, Backend, bool,
                                 ArrayRef<StringAttr>) {
  if (!target::findCard(card))
    return emitError() << "the GPU '" << card << "' is not known";
  return success();
}

TargetAttr TargetAttr::of(Operation *op) {
  for (Operation *outer = op; outer; outer = outer->getParentOp())
    if (auto module = dyn_cast<ModuleOp>(outer); module && kTarget.has(module))
      return kTarget.get(module);
  return get(op->getContext(), target::getDefaultCard().name, Backend::Cuda,
             /*deterministic=*/false, {});
}

target::Card TargetAttr::findCard() const {
  return *target::findCard(getCard());
}

double GroupAttr::getNumber(StringRef name) const {
  auto number = getOptions().getAs<FloatAttr>(name);
  return number ? number.getValueAsDouble() : 0;
}

bool GroupAttr::isSet(StringRef name) const {
  auto flag = getOptions().getAs<BoolAttr>(name);
  return flag && flag.getValue();
}
