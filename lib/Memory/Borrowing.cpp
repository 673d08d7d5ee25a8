//===- Borrowing.cpp - Activations in the gradients' memory ---------------===//

#include "Borrowing.h"
#include "quipc/Memory/Lifetimes.h"

#include <map>

using namespace mlir;
using namespace quipc;

using Lifetimes = llvm::MapVector<qexec::BufferOp, Lifetime>;

namespace {
/// Bytes that hold nothing before command `deadline`.
struct Vacancy {
  int64_t begin, end, deadline;
};
} // namespace

/// In order of their addresses. The gaps between gradients must stay zero.
static std::vector<Vacancy> findVacancies(const Lifetimes &lifetimes,
                                          ArrayRef<quip::StateOp> gradients) {
  constexpr int64_t kUntouched = std::numeric_limits<int64_t>::max();
  std::map<int64_t, Vacancy> byEnd;
  for (quip::StateOp gradient : gradients) {
    int64_t begin = *gradient.getOffset(),
            end = begin + quip::bytesOf(gradient.getType());
    byEnd[end] = {begin, end, kUntouched};
  }
  for (auto [buffer, lifetime] : lifetimes) {
    if (buffer.getSegment() != qexec::kStateSegment)
      continue;
    for (auto next = byEnd.upper_bound(*buffer.getOffset());
         next != byEnd.end() &&
         next->second.begin < *buffer.getOffset() + buffer.getBytes();
         ++next)
      next->second.deadline = std::min(next->second.deadline, lifetime.first);
  }
  std::vector<Vacancy> vacancies;
  for (Vacancy vacancy : llvm::make_second_range(byEnd))
    if (vacancy.deadline != kUntouched)
      vacancies.push_back(vacancy);
  return vacancies;
}

static int64_t findPeakCommand(const Lifetimes &lifetimes) {
  std::map<int64_t, int64_t> changes;
  for (auto [buffer, lifetime] : lifetimes) {
    if (!isUnplaced(buffer, qexec::Space::Device))
      continue;
    changes[lifetime.first] += buffer.getBytes();
    changes[lifetime.last + 1] -= buffer.getBytes();
  }
  std::pair<int64_t, int64_t> peak;
  int64_t live = 0;
  for (auto [command, change] : changes)
    peak = std::max(peak, {live += change, command});
  return peak.second;
}

/// Takes the lowest bytes that stay vacant until after command `last`.
static std::optional<int64_t> take(MutableArrayRef<Vacancy> vacancies,
                                   int64_t bytes, int64_t last) {
  size_t first = 0;
  for (auto [number, vacancy] : llvm::enumerate(vacancies)) {
    if (number > first && vacancies[number - 1].end != vacancy.begin)
      first = number;
    if (vacancy.deadline <= last) {
      first = number + 1;
      continue;
    }
    auto begin = static_cast<int64_t>(
        llvm::alignTo(vacancies[first].begin, qexec::kBufferAlignment));
    if (begin + bytes > vacancy.end)
      continue;
    for (Vacancy &filled : vacancies.slice(first, number - first))
      filled.deadline = 0;
    vacancy.begin = begin + bytes;
    return begin;
  }
  return std::nullopt;
}

int64_t quipc::borrowGradients(func::FuncOp program,
                               ArrayRef<quip::StateOp> gradients) {
  Lifetimes lifetimes = computeLifetimes(program);
  std::vector<Vacancy> vacancies = findVacancies(lifetimes, gradients);
  int64_t peak = findPeakCommand(lifetimes), borrowed = 0;
  SmallVector<std::pair<qexec::BufferOp, Lifetime>> live;
  for (auto [buffer, lifetime] : lifetimes)
    if (isUnplaced(buffer, qexec::Space::Device) && lifetime.first <= peak &&
        peak <= lifetime.last)
      live.emplace_back(buffer, lifetime);
  // Those that live longest have the fewest places, and help at the most times.
  llvm::sort(live, [](const auto &lhs, const auto &rhs) {
    return lhs.second.last != rhs.second.last
               ? lhs.second.last > rhs.second.last
               : lhs.first->isBeforeInBlock(rhs.first);
  });
  for (auto [buffer, lifetime] : live) {
    std::optional<int64_t> offset =
        take(vacancies, buffer.getBytes(), lifetime.last);
    if (!offset)
      continue;
    buffer.setSegment(qexec::kStateSegment);
    buffer.setOffset(offset);
    buffer.setBorrows(true);
    borrowed += buffer.getBytes();
  }
  return borrowed;
}
