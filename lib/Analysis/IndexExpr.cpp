//===- IndexExpr.cpp - Index arithmetic that knows its ranges -------------===//

#include "quipc/Analysis/IndexExpr.h"
#include "llvm/Support/MathExtras.h"

#include <numeric>

using namespace mlir;
using namespace quipc;
using Digit = IndexExpr::Digit;

static std::strong_ordering compareBases(const Digit &lhs, const Digit &rhs) {
  if (lhs.expression && rhs.expression)
    return *lhs.expression <=> *rhs.expression;
  return std::pair(static_cast<bool>(lhs.expression), lhs.variable) <=>
         std::pair(static_cast<bool>(rhs.expression), rhs.variable);
}

static std::strong_ordering compareDigits(const Digit &lhs, const Digit &rhs) {
  if (std::strong_ordering order = compareBases(lhs, rhs); std::is_neq(order))
    return order;
  return std::pair(lhs.divisor, lhs.modulus) <=>
         std::pair(rhs.divisor, rhs.modulus);
}

static int64_t getExtent(const Digit &digit) {
  return digit.modulus
             ? digit.modulus
             : llvm::divideCeilSigned(digit.baseExtent, digit.divisor);
}

std::strong_ordering IndexExpr::operator<=>(const IndexExpr &other) const {
  std::strong_ordering order = std::pair(terms.size(), constant) <=>
                               std::pair(other.terms.size(), other.constant);
  for (size_t i = 0; std::is_eq(order) && i < terms.size(); ++i) {
    order = terms[i].factor <=> other.terms[i].factor;
    if (std::is_eq(order))
      order = compareDigits(terms[i].digit, other.terms[i].digit);
  }
  return order;
}

IndexExpr IndexExpr::fromDigit(Digit digit) {
  if (digit.modulus >= llvm::divideCeilSigned(digit.baseExtent, digit.divisor))
    digit.modulus = 0;
  if (getExtent(digit) <= 1)
    return 0;
  if (digit.expression && digit.divisor == 1 && digit.modulus == 0)
    return *digit.expression;
  IndexExpr result;
  result.terms.push_back({std::move(digit), 1});
  return result;
}

IndexExpr IndexExpr::variable(unsigned number, int64_t extent) {
  return fromDigit({nullptr, number, extent});
}

IndexExpr IndexExpr::operator*(int64_t factor) const {
  if (factor == 0)
    return 0;
  IndexExpr result = *this;
  result.constant *= factor;
  for (Term &term : result.terms)
    term.factor *= factor;
  return result;
}

IndexExpr IndexExpr::operator+(const IndexExpr &other) const {
  IndexExpr result = *this;
  result.constant += other.constant;
  for (const Term &term : other.terms) {
    auto *place = llvm::partition_point(result.terms, [&](const Term &present) {
      return std::is_lt(compareDigits(present.digit, term.digit));
    });
    if (place == result.terms.end() ||
        std::is_neq(compareDigits(place->digit, term.digit))) {
      result.terms.insert(place, term);
      continue;
    }
    place->factor += term.factor;
    if (place->factor == 0)
      result.terms.erase(place);
  }
  return result.joinDigits();
}

/// x % 8 + (x / 8) * 8 becomes x.
IndexExpr IndexExpr::joinDigits() const {
  for (size_t low = 0; low < terms.size(); ++low) {
    for (size_t high = low + 1; high < terms.size(); ++high) {
      const auto &[digit, factor] = terms[low];
      const Term &next = terms[high];
      if (digit.modulus == 0 || next.factor != factor * digit.modulus ||
          next.digit.divisor != digit.divisor * digit.modulus ||
          std::is_neq(compareBases(digit, next.digit)))
        continue;
      Digit joined = digit;
      joined.modulus *= next.digit.modulus;
      IndexExpr rest = *this;
      rest.terms.erase(rest.terms.begin() + high);
      rest.terms.erase(rest.terms.begin() + low);
      return rest + fromDigit(joined) * factor;
    }
  }
  return *this;
}

/// Gives a and b such that this is a * unit + b, with b's constant in [0,
/// unit).
std::pair<IndexExpr, IndexExpr> IndexExpr::splitMultiples(int64_t unit) const {
  IndexExpr multiples = llvm::divideFloorSigned(constant, unit),
            rest = llvm::mod(constant, unit);
  for (const Term &term : terms) {
    if (term.factor % unit == 0)
      multiples.terms.push_back({term.digit, term.factor / unit});
    else
      rest.terms.push_back(term);
  }
  return {multiples, rest};
}

std::pair<IndexExpr, IndexExpr> IndexExpr::divide(int64_t divisor) const {
  auto [quotient, rest] = splitMultiples(divisor);
  if (rest.getMax() < divisor)
    return {quotient, rest};

  // The part of the rest that is below a common factor cannot carry.
  for (const Term &term : rest.terms) {
    int64_t unit = std::gcd(term.factor, divisor);
    auto [high, low] = rest.splitMultiples(unit);
    if (unit == 1 || low.getMax() >= unit)
      continue;
    auto [highQuotient, highRest] = high.divide(divisor / unit);
    return {quotient + highQuotient, highRest * unit + low};
  }

  Digit digit = rest.terms.front().digit;
  bool isOneDigit = rest.terms.size() == 1 && rest.terms.front().factor == 1 &&
                    rest.constant == 0;
  if (!isOneDigit || digit.modulus % divisor != 0)
    digit = {std::make_shared<IndexExpr>(rest), 0, rest.getMax() + 1};
  Digit high = digit, low = digit;
  high.divisor *= divisor;
  high.modulus /= divisor;
  low.modulus = divisor;
  return {quotient + fromDigit(high), fromDigit(low)};
}

int64_t IndexExpr::getMax() const {
  int64_t max = constant;
  for (const Term &term : terms)
    max += std::max<int64_t>(term.factor, 0) * (getExtent(term.digit) - 1);
  return max;
}

int64_t IndexExpr::getMin() const { return -(*this * -1).getMax(); }

bool IndexExpr::uses(unsigned variable) const {
  return llvm::any_of(terms, [&](const Term &term) {
    return term.digit.expression ? term.digit.expression->uses(variable)
                                 : term.digit.variable == variable;
  });
}

bool IndexExpr::isMultipleOf(int64_t number) const {
  return splitMultiples(number).second == 0;
}

IndexExpr IndexExpr::fromAffine(AffineExpr expression,
                                ArrayRef<IndexExpr> dims) {
  if (auto dim = dyn_cast<AffineDimExpr>(expression))
    return dims[dim.getPosition()];
  if (auto number = dyn_cast<AffineConstantExpr>(expression))
    return number.getValue();
  auto binary = cast<AffineBinaryOpExpr>(expression);
  IndexExpr lhs = fromAffine(binary.getLHS(), dims),
            rhs = fromAffine(binary.getRHS(), dims);
  switch (binary.getKind()) {
  case AffineExprKind::Add:
    return lhs + rhs;
  case AffineExprKind::Mul:
    return lhs * rhs.constant;
  case AffineExprKind::Mod:
    return lhs.mod(rhs.constant);
  case AffineExprKind::CeilDiv:
    return (lhs + (rhs.constant - 1)).floorDiv(rhs.constant);
  default:
    return lhs.floorDiv(rhs.constant);
  }
}

AffineExpr IndexExpr::toAffine(MLIRContext *context,
                               function_ref<unsigned(unsigned)> dims) const {
  AffineExpr sum = getAffineConstantExpr(0, context);
  for (const auto &[digit, factor] : terms) {
    AffineExpr base = digit.expression
                          ? digit.expression->toAffine(context, dims)
                          : getAffineDimExpr(dims(digit.variable), context);
    AffineExpr divided = base.floorDiv(digit.divisor);
    sum = sum + (digit.modulus ? divided % digit.modulus : divided) * factor;
  }
  return sum + constant;
}

IndexExpr quipc::linearize(ArrayRef<IndexExpr> index, ArrayRef<int64_t> shape) {
  IndexExpr position;
  for (auto [coordinate, size] : llvm::zip_equal(index, shape))
    position = position * size + coordinate;
  return position;
}

Index quipc::delinearize(const IndexExpr &position, ArrayRef<int64_t> shape) {
  Index index(shape.size());
  IndexExpr rest = position;
  size_t outermost =
      llvm::find_if(shape, [](int64_t size) { return size != 1; }) -
      shape.begin();
  for (size_t dim = shape.size(); dim-- > outermost;) {
    if (dim == outermost)
      index[dim] = rest;
    else if (shape[dim] != 1)
      std::tie(rest, index[dim]) = rest.divide(shape[dim]);
  }
  return index;
}

Index quipc::getVariables(ArrayRef<int64_t> shape) {
  Index index;
  for (auto [dim, size] : llvm::enumerate(shape))
    index.push_back(IndexExpr::variable(dim, size));
  return index;
}
