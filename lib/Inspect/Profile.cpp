//===- Profile.cpp - A program's memory by time and by module -------------===//

#include "Report.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"

#include <map>

using namespace llvm;
using namespace quipc;

/// More modules than this are too many to read, and their layers are merged.
static constexpr size_t kMostModules = 32;

static std::string mergeLayers(StringRef path) {
  SmallVector<StringRef> parts(split(path, '.'));
  for (StringRef &part : parts)
    if (!part.empty() && all_of(part, isDigit))
      part = "*";
  return join(parts, ".");
}

static std::string describeType(const fb::TemporaryT &temporary) {
  if (temporary.workspace)
    return "workspace";
  return formatv("{0}[{1}]",
                 StringRef(fb::EnumNameDType(temporary.dtype)).lower(),
                 make_range(temporary.shape.begin(), temporary.shape.end()));
}

static uint64_t findMostBytes(ArrayRef<const fb::TemporaryT *> temporaries) {
  // Ends sort before the starts at the same command.
  std::vector<std::tuple<uint32_t, bool, uint64_t>> changes;
  for (const fb::TemporaryT *temporary : temporaries) {
    changes.emplace_back(temporary->first, true, temporary->bytes);
    changes.emplace_back(temporary->last + 1, false, temporary->bytes);
  }
  sort(changes);
  uint64_t live = 0, most = 0;
  for (auto [command, starts, bytes] : changes)
    most = std::max(most, starts ? live += bytes : live -= bytes);
  return most;
}

std::string quipc::describeModule(StringRef path) {
  if (path.empty())
    return "(outside any module)";
  // The children of a Sequential.
  return ((path == "*" || all_of(path, isDigit) ? "module " : "") + path).str();
}

Profile quipc::computeProfile(const fb::ProgramT &program) {
  Profile profile;
  std::vector<uint64_t> taken(program.commands.size()), freed(taken);
  StringSet<> paths;
  for (const auto &temporary : program.temporaries) {
    taken[temporary->first] += temporary->bytes;
    freed[temporary->last] += temporary->bytes;
    paths.insert(temporary->label);
  }
  uint64_t live = 0;
  for (auto [more, less] : zip(taken, freed)) {
    profile.live.push_back(live += more);
    live -= less;
  }
  profile.peak = max_element(profile.live) - profile.live.begin();

  std::map<std::string, std::vector<const fb::TemporaryT *>> modules;
  for (const auto &temporary : program.temporaries)
    modules[paths.size() > kMostModules ? mergeLayers(temporary->label)
                                        : temporary->label]
        .push_back(temporary.get());
  for (auto &[label, temporaries] : modules) {
    std::string path = describeModule(label);
    std::map<std::pair<std::string, uint64_t>, uint64_t> counts;
    uint64_t bytesAtPeak = 0;
    for (const fb::TemporaryT *temporary : temporaries) {
      if (temporary->first > profile.peak || temporary->last < profile.peak)
        continue;
      bytesAtPeak += temporary->bytes;
      ++counts[{describeType(*temporary), temporary->bytes}];
    }
    profile.modules.push_back({path, bytesAtPeak, findMostBytes(temporaries)});
    for (auto &[kind, count] : counts)
      profile.buffersAtPeak.push_back({path, kind.first, kind.second, count});
  }

  auto orderOf = [](StringRef lhs, StringRef rhs) {
    return lhs.compare_numeric(rhs);
  };
  sort(profile.modules, [&](const auto &lhs, const auto &rhs) {
    return std::tuple(rhs.bytesAtPeak, rhs.mostBytes,
                      orderOf(lhs.path, rhs.path)) <
           std::tuple(lhs.bytesAtPeak, lhs.mostBytes, 0);
  });
  sort(profile.buffersAtPeak, [&](const auto &lhs, const auto &rhs) {
    return std::tuple(rhs.bytes * rhs.count, orderOf(lhs.path, rhs.path),
                      orderOf(lhs.type, rhs.type)) <
           std::tuple(lhs.bytes * lhs.count, 0, 0);
  });
  return profile;
}
