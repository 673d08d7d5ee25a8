//===- KernelPrinter.cpp - A kernel's scalar code as C++ ------------------===//

#include "KernelPrinter.h"
#include "dialects/Exec/GroupedOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace quipc;
using namespace quipc::qexec;
using llvm::formatv;

static bool reducesRow(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce && reduce.isOverRow();
}

SmallVector<ReduceOp> KernelPrinter::Sweep::listRowReductions() const {
  return llvm::filter_to_vector(reductions, reducesRow);
}

KernelPrinter::KernelPrinter(KernelOp kernel)
    : kernel(kernel), rows(kernel.getRows()), columns(kernel.getColumns()),
      chunk(kernel.getChunk()), usesColumn({kernel.getColumn()}),
      variables({kernel.getRow(), kernel.getColumn(), kernel.getBand()}) {
  for (auto [variable, name] :
       llvm::zip(variables, std::array{"row", "column", "band"}))
    names[variable] = name;
  for (auto [number, memref] : llvm::enumerate(kernel.getMemrefs()))
    names[memref] = formatv("p{0}", number);

  for (auto [number, op] : llvm::enumerate(*kernel.getBody())) {
    bool varies = isa<HadamardOp, ReduceOp>(op) ||
                  llvm::any_of(op.getOperands(), [&](Value operand) {
                    return usesColumn.contains(operand);
                  });
    for (Value result : op.getResults()) {
      names[result] = formatv("v{0}", number);
      if (varies && !reducesRow(&op))
        usesColumn.insert(result);
      if (isa<ClampOp>(op))
        variables.push_back(result);
    }
  }
  for (ReduceOp op : kernel.getOps<ReduceOp>())
    (op.isOverRow() ? rowReductions : columnReductions).push_back(op);
  llvm::append_range(transforms, kernel.getOps<HadamardOp>());
  llvm::append_range(accumulations, kernel.getOps<AccumulateOp>());
  for (StoreOp op : kernel.getOps<StoreOp>())
    if (op.getLevel() != Level::Element)
      (op.getLevel() == Level::Row ? rowStores : columnStores).push_back(op);
  planSweeps();
}

/// The maximum of the row x, if `sum` is that of exp(x - maximum) in f32.
static ReduceOp findSubtractedMaximum(ReduceOp sum) {
  auto exp = sum.getInput().getDefiningOp<math::ExpOp>();
  auto shifted =
      exp ? exp.getOperand().getDefiningOp<arith::SubFOp>() : nullptr;
  auto most = shifted ? shifted.getRhs().getDefiningOp<ReduceOp>() : nullptr;
  return most && most.isOverRow() && most.getCombiner() == Combiner::Max &&
                 most.getInput() == shifted.getLhs() &&
                 sum.getCombiner() == Combiner::Sum && sum.getType().isF32()
             ? most
             : nullptr;
}

bool KernelPrinter::foldSoftmaxSums() {
  for (ReduceOp sum : rowReductions)
    if (ReduceOp most = findSubtractedMaximum(sum))
      maxima[sum] = most;
  if (maxima.empty())
    return false;
  planSweeps();
  return true;
}

Value KernelPrinter::findLiveRows() {
  if (rowReductions.empty() || !columnReductions.empty() ||
      !accumulations.empty())
    return {};
  for (LiveRowsOp live : kernel.getOps<LiveRowsOp>()) {
    llvm::SetVector<Operation *> reached;
    reached.insert(live);
    for (size_t next = 0; next < reached.size(); ++next)
      reached.insert_range(reached[next]->getUsers());
    if (live.getRows() == rows &&
        llvm::all_of(kernel.getOps<StoreOp>(),
                     [&](StoreOp store) { return reached.contains(store); }))
      return live.getCount();
  }
  return {};
}

KernelPrinter::Sweep &KernelPrinter::addToSweep(ValueRange needs,
                                                size_t earliest) {
  for (Value value : needs)
    earliest = std::max(earliest, sweepsNeeded.lookup(value));
  sweeps.resize(std::max(sweeps.size(), earliest + 1));
  llvm::append_range(sweeps[earliest].needs, needs);
  return sweeps[earliest];
}

void KernelPrinter::countSweepsNeeded() {
  for (Operation &op : *kernel.getBody()) {
    ReduceOp most = maxima.lookup(&op);
    size_t needed = 0;
    for (Value operand : most ? most->getOperands() : op.getOperands())
      needed = std::max(needed, sweepsNeeded.lookup(operand));
    for (Value result : op.getResults())
      sweepsNeeded[result] = needed + (reducesRow(&op) || isa<HadamardOp>(op));
  }
}

void KernelPrinter::planSweeps() {
  countSweepsNeeded();
  sweeps.clear();
  for (ReduceOp op : kernel.getOps<ReduceOp>()) {
    if (ReduceOp most = maxima.lookup(op))
      addToSweep(most.getInput()).runningSums.push_back(op);
    else
      addToSweep(op.getInput()).reductions.push_back(op);
  }
  for (HadamardOp op : transforms)
    addToSweep(op.getPieces()).transforms.push_back(op);
  for (AccumulateOp op : accumulations)
    addToSweep(op->getOperands()).accumulations.push_back(op);

  // A store may overwrite an input, so it waits for the last sweep that loads.
  auto loads = [&](ArrayRef<Value> values) {
    return llvm::any_of(findNeeded(values), [](Operation *op) {
      auto load = dyn_cast<LoadOp>(op);
      return load && !getTransform(load);
    });
  };
  size_t lastToLoad = 0;
  for (auto [number, sweep] : llvm::enumerate(sweeps))
    if (loads(sweep.needs))
      lastToLoad = number;
  // A result's pieces are stored together.
  DenseMap<Value, size_t> ready;
  for (StoreOp op : kernel.getOps<StoreOp>()) {
    size_t &sweep = ready[op.getMemref()];
    sweep = std::max(sweep, sweepsNeeded.lookup(op.getValue()));
  }
  for (StoreOp op : kernel.getOps<StoreOp>())
    if (op.getLevel() == Level::Element && loads({op.getValue()}))
      lastToLoad = std::max(lastToLoad, ready[op.getMemref()]);
  for (StoreOp op : kernel.getOps<StoreOp>())
    if (op.getLevel() == Level::Element)
      addToSweep(op.getValue(), std::max(lastToLoad, ready[op.getMemref()]))
          .stores.push_back(op);
}

void KernelPrinter::foldInto(int64_t length) {
  rows = rows * columns / length;
  columns = length;
}

std::string KernelPrinter::printParameters() const {
  SmallVector<std::string> parameters;
  for (Value memref : KernelOp(kernel).getMemrefs())
    parameters.push_back(getDeclaration(memref));
  return llvm::join(parameters, ", ");
}

FailureOr<KernelSource>
KernelPrinter::printFunction(const Twine &header, KernelSource launch,
                             function_ref<void()> body) {
  SmallVector<std::string> sizes;
  for (Value memref : kernel.getMemrefs())
    sizes.push_back(
        formatv("{0}[{1}]", getMemoryType(getElement(memref)),
                cast<MemRefType>(memref.getType()).getNumElements()));
  line("// <<<{0}, {1}, {2}>>>({3})", launch.blocks, launch.threads,
       launch.sharedBytes, llvm::join(sizes, ", "));
  nest("extern \"C\" " + header, [&] {
    int bits = kernel.getWideIndices() ? 64 : 32;
    line("typedef u{0} Index;", bits);
    line("typedef i{0} SignedIndex;", bits);
    body();
  });
  if (hasFailed)
    return failure();
  launch.text = std::move(text);
  return launch;
}

FailureOr<KernelSource>
KernelPrinter::printCudaKernel(KernelSource launch, int64_t blocksAtOnce,
                               function_ref<void()> body) {
  std::string bounds = std::to_string(launch.threads);
  if (blocksAtOnce > 0)
    bounds += formatv(", {0}", blocksAtOnce);
  return printFunction(
      formatv("__global__ void __launch_bounds__({0}) {1}({2})", bounds,
              kernel.getName(), printParameters()),
      std::move(launch), [&] {
        line("awaitProducers();");
        body();
      });
}

FailureOr<KernelSource>
KernelPrinter::printCpuKernel(int64_t blocks, int64_t elements,
                              function_ref<void()> body) {
  return printFunction(
      formatv("void {0}(void *const *operands, long first, long last)",
              kernel.getName()),
      {"", blocks, std::min<int64_t>(elements, INT32_MAX)}, [&] {
        for (auto [number, memref] : llvm::enumerate(kernel.getMemrefs()))
          line("{0} = static_cast<{1} *>(operands[{2}]);",
               getDeclaration(memref), getMemoryType(getElement(memref)),
               number);
        nest("for (Index block = first; block < Index(last); ++block)", body);
      });
}

void KernelPrinter::nest(const Twine &header, function_ref<void()> body) {
  line("{0} {{", header.str());
  DenseSet<Value> outside = defined;
  ++depth;
  body();
  --depth;
  defined = std::move(outside);
  line("}");
}

SmallVector<Operation *>
KernelPrinter::findNeeded(ArrayRef<Value> roots) const {
  DenseSet<Value> needed(llvm::from_range, roots);
  SmallVector<Operation *> ops;
  for (Operation &op : llvm::reverse(*KernelOp(kernel).getBody())) {
    if (op.getNumResults() == 0 || isa<ReduceOp, HadamardOp>(op) ||
        !needed.contains(op.getResult(0)) || defined.contains(op.getResult(0)))
      continue;
    ops.push_back(&op);
    if (!heldValues.contains(op.getResult(0)))
      needed.insert_range(op.getOperands());
  }
  std::reverse(ops.begin(), ops.end());
  return ops;
}

void KernelPrinter::define(ArrayRef<Value> roots,
                           function_ref<bool(Value)> wanted) {
  for (Operation *op : findNeeded(roots))
    if (wanted(op->getResult(0)))
      defineAs(op->getResult(0), heldValues.contains(op->getResult(0))
                                     ? heldValues.at(op->getResult(0))
                                     : printExpression(op));
}

void KernelPrinter::defineAs(Value value, StringRef expression) {
  line("const {0} {1} = {2};", getRegisterType(value.getType()), getName(value),
       expression);
  defined.insert(value);
}

void KernelPrinter::defineRowLoads() {
  SmallVector<Value> roots = getValues(rowStores);
  for (const Sweep &sweep : sweeps)
    roots.append(sweep.needs);
  define(roots, [&](Value value) {
    return !usesColumn.contains(value) && sweepsNeeded.lookup(value) == 0;
  });
}

SmallVector<Value> KernelPrinter::getValues(ArrayRef<StoreOp> stores) {
  return llvm::map_to_vector(
      stores, [](StoreOp store) -> Value { return store.getValue(); });
}

IndexExpr KernelPrinter::getTarget(StoreOp op) const {
  return getPosition(op.getPositionAttr().getValue(),
                     ArrayRef(variables).take_front(2), {});
}

std::string KernelPrinter::printTarget(StoreOp op) const {
  if (op.getPositionAttr())
    return printPosition(getTarget(op));
  if (op.getLevel() == Level::Row)
    return "row";
  if (rows == 1)
    return "column";
  return formatv("{0} * {1} + column",
                 op.getLevel() == Level::Column ? "band" : "row", columns);
}

void KernelPrinter::printStores(ArrayRef<StoreOp> stores) {
  defineAll(getValues(stores));
  for (StoreOp store : stores)
    line("pack({0}[{1}], {2});", getName(store.getMemref()), printTarget(store),
         getName(store.getValue()));
}

//===----------------------------------------------------------------------===//
// Types and names
//===----------------------------------------------------------------------===//

Type KernelPrinter::getElement(Value memref) {
  return cast<MemRefType>(memref.getType()).getElementType();
}

std::string KernelPrinter::printRounding(StringRef expression, Type type) {
  return formatv("{0}({1})",
                 type.isBF16()     ? "roundToBf16"
                 : type.isF16()    ? "roundToF16"
                 : type.isFloat(8) ? "roundToE4m3"
                                   : getRegisterType(type),
                 expression);
}

std::string KernelPrinter::getName(Value value) const {
  return names.at(value);
}

StringRef KernelPrinter::getRegisterType(Type type) {
  if (type.isIndex())
    return "Index";
  if (isa<FloatType>(type))
    return type.isF64() ? "double" : "float";
  constexpr std::array<StringRef, 7> kByLogOfWidth = {"bool", "",    "",   "i8",
                                                      "i16",  "i32", "i64"};
  return kByLogOfWidth[llvm::Log2_32(type.getIntOrFloatBitWidth())];
}

StringRef quipc::getMemoryType(Type element) {
  return element.isBF16()     ? "bf16"
         : element.isF16()    ? "f16"
         : element.isFloat(8) ? "e4m3"
                              : KernelPrinter::getRegisterType(element);
}

std::string KernelPrinter::getDeclaration(Value memref) const {
  bool isInput = llvm::all_of(memref.getUsers(), llvm::IsaPred<LoadOp>);
  return formatv("{0}{1} *{2}", isInput ? "const " : "",
                 getMemoryType(getElement(memref)), getName(memref));
}

StringRef KernelPrinter::getCombiner(ReduceOp op) {
  constexpr std::array<StringRef, 3> kCombiners = {"Sum", "Max", "Min"};
  return kCombiners[static_cast<size_t>(op.getCombiner())];
}

static std::string printFloat(double number, Type type) {
  if (std::isfinite(number)) {
    std::string digits;
    llvm::raw_string_ostream(digits)
        << llvm::format("%#.*g", type.isF64() ? 17 : 9, number);
    return type.isF64() ? digits : digits + "f";
  }
  if (type.isF64())
    return formatv("doubleOfBits({0:x}ull)", llvm::bit_cast<uint64_t>(number));
  return formatv("floatOfBits({0:x}u)",
                 llvm::bit_cast<uint32_t>(static_cast<float>(number)));
}

static std::string printInteger(int64_t number) {
  return number == std::numeric_limits<int64_t>::min()
             ? "i64(1ull << 63)"
             : formatv("{0}ll", number).str();
}

std::string KernelPrinter::getIdentity(ReduceOp op) {
  if (op.getCombiner() == Combiner::Sum)
    return "0";
  bool isMin = op.getCombiner() == Combiner::Min;
  if (isa<FloatType>(op.getType()))
    return printFloat((isMin ? 1 : -1) *
                          std::numeric_limits<double>::infinity(),
                      op.getType());
  return printInteger(isMin ? std::numeric_limits<int64_t>::max()
                            : std::numeric_limits<int64_t>::min());
}

//===----------------------------------------------------------------------===//
// Expressions
//===----------------------------------------------------------------------===//

IndexExpr
KernelPrinter::getPosition(AffineMap map, ValueRange indices,
                           const std::optional<IndexExpr> &column) const {
  KernelOp op = kernel;
  Index positions = {IndexExpr::variable(0, rows),
                     column.value_or(IndexExpr::variable(1, columns)),
                     IndexExpr::variable(2, op.getRows() / op.getChunk())};
  if (columns != op.getColumns())
    positions = {0, positions[0] * columns + positions[1], 0};
  Index dims;
  for (Value index : indices) {
    unsigned number = llvm::find(variables, index) - variables.begin();
    auto clamp = index.getDefiningOp<ClampOp>();
    dims.push_back(clamp ? IndexExpr::variable(number, clamp.getSize())
                         : positions[number]);
  }
  return IndexExpr::fromAffine(map.getResult(0), dims);
}

/// In unsigned arithmetic: nothing that is divided is negative, and sums may
/// wrap.
std::string KernelPrinter::printPosition(const IndexExpr &position) const {
  SmallVector<std::string> terms;
  for (const auto &[digit, factor] : position.getTerms()) {
    std::string &term = terms.emplace_back(
        digit.expression ? "(" + printPosition(*digit.expression) + ")"
                         : getName(variables[digit.variable]));
    if (digit.divisor != 1)
      term += formatv(" / {0}", digit.divisor);
    if (digit.modulus != 0)
      term += formatv(" % {0}", digit.modulus);
    if (factor != 1)
      term += formatv(" * {0}", factor);
  }
  if (position.getConstant() != 0 || terms.empty())
    terms.push_back(formatv("Index({0})", position.getConstant()));
  return llvm::join(terms, " + ");
}

Type KernelPrinter::getHeldElement(Value memref) const {
  Type element = getElement(memref);
  return memref.getDefiningOp() && !element.isF64()
             ? Float32Type::get(element.getContext())
             : element;
}

std::string KernelPrinter::printAddress(LoadOp op) const {
  return formatv("{0} + ({1})", getName(op.getMemref()),
                 printPosition(getPosition(op)));
}

std::string KernelPrinter::roundLoaded(LoadOp op, std::string element) const {
  return getHeldElement(op.getMemref()) == op.getType()
             ? std::move(element)
             : printRounding(element, op.getType());
}

std::string KernelPrinter::printLoad(LoadOp op) {
  std::string element =
      getTransform(op)
          ? roundLoaded(op, formatv("unpack(*({0}))", printAddress(op)))
          : formatv("unpack({0}[{1}])", getName(op.getMemref()),
                    printPosition(getPosition(op)))
                .str();
  return op.getGuard()
             ? formatv("{0} ? {1} : 0", getName(op.getGuard()), element).str()
             : element;
}

/// A format in which {0}, {1} and {2} are the operands, or empty.
static std::string getFormat(Operation *op) {
  StringRef name = op->getName().stripDialect();
  if (op->getName().getDialectNamespace() == "math")
    return "math::" + name.str() +
           (op->getNumOperands() == 1 ? "({0})" : "({0}, {1})");
  if (auto compare = dyn_cast<arith::CmpFOp>(op))
    name = stringifyCmpFPredicate(compare.getPredicate());
  if (auto compare = dyn_cast<arith::CmpIOp>(op))
    name = stringifyCmpIPredicate(compare.getPredicate());
  auto division = dyn_cast<arith::DivFOp>(op);
  if (division && division.getFastmath() == arith::FastMathFlags::arcp)
    return "math::roughDivide({0}, {1})";
  return llvm::StringSwitch<const char *>(name)
      .Case("addf", "{0} + {1}")
      .Case("subf", "{0} - {1}")
      .Case("mulf", "{0} * {1}")
      .Case("divf", "{0} / {1}")
      .Case("negf", "-{0}")
      .Case("addi", "u64({0}) + u64({1})")
      .Case("subi", "u64({0}) - u64({1})")
      .Case("muli", "u64({0}) * u64({1})")
      .Case("divsi", "math::divide({0}, {1})")
      .Case("andi", "{0} & {1}")
      .Case("ori", "{0} | {1}")
      .Case("xori", "{0} ^ {1}")
      .Case("shrui", "u64({0}) >> {1}")
      .Cases({"maximumf", "maxsi"}, "Max::of({0}, {1})")
      .Cases({"minimumf", "minsi"}, "Min::of({0}, {1})")
      .Cases({"oeq", "eq"}, "{0} == {1}")
      .Cases({"une", "ne"}, "{0} != {1}")
      .Cases({"olt", "slt"}, "{0} < {1}")
      .Cases({"ole", "sle"}, "{0} <= {1}")
      .Cases({"ogt", "sgt"}, "{0} > {1}")
      .Cases({"oge", "sge"}, "{0} >= {1}")
      .Case("select", "{0} ? {1} : {2}")
      .Cases({"extf", "extsi", "trunci", "sitofp", "fptosi"}, "{0}")
      .Case("extui", "(unsigned char){0}")
      .Case("bitcast", "bitsOfFloat({0})")
      .Default("");
}

std::string
KernelPrinter::printScalarOp(Operation *op,
                             const DenseMap<Value, std::string> &names) {
  if (auto rounding = dyn_cast<arith::TruncFOp>(op))
    return printRounding(names.at(rounding.getIn()), rounding.getType());
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    if (auto number = dyn_cast<FloatAttr>(constant.getValue()))
      return printFloat(number.getValueAsDouble(), number.getType());
    return printInteger(
        cast<IntegerAttr>(constant.getValue()).getValue().getSExtValue());
  }
  std::string format = getFormat(op);
  if (format.empty())
    op->emitOpError("cannot be emitted");
  std::array<std::string, 3> operands;
  for (auto [name, operand] : llvm::zip(operands, op->getOperands()))
    name = names.at(operand);
  return formatv(/*Validate=*/false, format.c_str(), operands[0], operands[1],
                 operands[2]);
}

/// Whether a position is the row's label, in 32 bits for each element.
std::optional<std::string> KernelPrinter::printPositionTest(Operation *op) {
  auto test = dyn_cast<arith::CmpIOp>(op);
  if (!test || test.getPredicate() != arith::CmpIPredicate::eq ||
      kernel.getWideIndices())
    return std::nullopt;
  for (auto [position, label] : {std::pair(test.getLhs(), test.getRhs()),
                                 {test.getRhs(), test.getLhs()}})
    if (position.getDefiningOp<PositionOp>() && usesColumn.contains(position) &&
        !usesColumn.contains(label))
      return formatv("i32({0}) == asPosition({1})", getName(position),
                     getName(label));
  return std::nullopt;
}

std::string KernelPrinter::printExpression(Operation *op) {
  if (std::optional<std::string> test = printPositionTest(op))
    return *test;
  if (auto load = dyn_cast<LoadOp>(op))
    return printLoad(load);
  if (auto live = dyn_cast<LiveRowsOp>(op))
    return getName(live.getInput());
  if (auto position = dyn_cast<PositionOp>(op))
    return formatv("SignedIndex({0})", printPosition(getPosition(position)));
  if (auto below = dyn_cast<BelowOp>(op))
    return formatv("SignedIndex({0}) < {1}", printPosition(getPosition(below)),
                   below.getBound());
  if (auto clamp = dyn_cast<ClampOp>(op))
    return formatv("Min::of(Max::of({0}, 0ll), {1}ll)",
                   getName(clamp.getInput()), clamp.getSize() - 1);
  std::string expression = printScalarOp(op, names);
  hasFailed |= expression.empty();
  return expression;
}
