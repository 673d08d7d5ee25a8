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

static json::Object describeDevice(const Report &report, size_t number) {
  const DeviceSummary &device = report.plan.devices[number];
  json::Array parts, programs;
  for (auto [name, bytes] : device.fixedParts)
    parts.push_back(json::Object{{"name", name}, {"bytes", bytes}});
  for (const auto &program : report.artifact.programs)
    if (program->device == number && !program->commands.empty())
      programs.push_back(describeProgram(*program));
  return json::Object{
      {"fixedParts", std::move(parts)},   {"arena", device.arenaBytes},
      {"peakLive", device.peakLiveBytes}, {"total", device.totalBytes},
      {"budget", device.budget},          {"programs", std::move(programs)}};
}

void quipc::writePage(const Report &report, raw_ostream &out) {
  json::Array devices, stages, timeline;
  for (size_t number = 0; number < report.plan.devices.size(); ++number)
    devices.push_back(describeDevice(report, number));
  for (const StageSummary &stage : report.plan.stages)
    stages.push_back(json::Object{{"device", stage.device},
                                  {"modules", describeModules(stage.modules)},
                                  {"time", stage.milliseconds},
                                  {"sent", stage.sentBytes}});
  for (const SpanSummary &span : report.plan.timeline)
    timeline.push_back(json::Object{{"device", span.device},
                                    {"kind", span.kind},
                                    {"microBatch", span.microBatch},
                                    {"begin", span.begin},
                                    {"end", span.end}});
  std::string data;
  raw_string_ostream stream(data);
  stream << json::Object{{"file", json::fixUTF8(report.fileName)},
                         {"description", describeStep(report)},
                         {"devices", std::move(devices)},
                         {"stages", std::move(stages)},
                         {"time", report.plan.milliseconds},
                         {"timeline", std::move(timeline)}};

  // Without a '<', no name can end the element that holds the data.
  auto [before, after] = StringRef(kPage).split("{{data}}");
  out << before << join(split(data, '<'), "\\u003c") << after;
}
