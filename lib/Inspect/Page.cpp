//===- Page.cpp - The plan as one web page --------------------------------===//
//
// The page is fixed but for one JSON value, which its script draws.
//
//===----------------------------------------------------------------------===//

#include "Report.h"
#include "lib/Inspect/PageText.h"
#include "llvm/ADT/StringExtras.h"

using namespace llvm;
using namespace quipc;

static json::Object describeProgram(const fb::ProgramT &program) {
  Profile profile = computeProfile(program);
  json::Array modules, buffers, labels, commands;
  for (const Profile::Module &module : profile.modules)
    modules.push_back(json::Object{{"path", json::fixUTF8(module.path)},
                                   {"atPeak", module.bytesAtPeak},
                                   {"most", module.mostBytes}});
  for (const Profile::Buffers &equal : profile.buffersAtPeak)
    buffers.push_back(json::Object{{"path", json::fixUTF8(equal.path)},
                                   {"type", equal.type},
                                   {"bytes", equal.bytes},
                                   {"count", equal.count}});
  StringMap<size_t> numbers;
  for (const auto &command : program.commands) {
    auto [entry, isNew] = numbers.try_emplace(command->label, labels.size());
    if (isNew)
      labels.push_back(json::fixUTF8(describeModule(command->label)));
    commands.push_back(entry->second);
  }
  return json::Object{{"name", json::fixUTF8(program.name)},
                      {"live", profile.live},
                      {"peak", profile.peak},
                      {"labels", std::move(labels)},
                      {"labelOfCommand", std::move(commands)},
                      {"modules", std::move(modules)},
                      {"buffers", std::move(buffers)}};
}

void quipc::writePage(const Report &report, raw_ostream &out) {
  json::Array parts, programs;
  for (auto [name, bytes] : report.plan.fixedParts)
    parts.push_back(json::Object{{"name", name}, {"bytes", bytes}});
  for (const auto &program : report.artifact.programs)
    if (!program->commands.empty())
      programs.push_back(describeProgram(*program));
  std::string data;
  raw_string_ostream stream(data);
  stream << json::Object{{"file", json::fixUTF8(report.fileName)},
                         {"description", describeStep(report)},
                         {"fixedParts", std::move(parts)},
                         {"arena", report.plan.arenaBytes},
                         {"peakLive", report.plan.peakLiveBytes},
                         {"total", report.plan.totalBytes},
                         {"budget", report.plan.budget},
                         {"programs", std::move(programs)}};

  // Without a '<', no name can end the element that holds the data.
  auto [before, after] = StringRef(kPage).split("{{data}}");
  out << before << join(split(data, '<'), "\\u003c") << after;
}
