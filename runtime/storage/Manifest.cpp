#include "storage/Manifest.h"

#include "core/Error.h"
#include "quipc/Format/Json.h"
#include "storage/Folder.h"

namespace quipc::storage {
namespace {

using runtime::Error;

constexpr uint64_t currentVersion = 2;
constexpr uint64_t maxManifestBytes = 64 << 20;

constexpr std::pair<const char *, Digest Manifest::*> digests[] = {
    {weightsFile, &Manifest::weights},
    {optimizerFile, &Manifest::optimizer},
    {extraFile, &Manifest::extra}};

Manifest parseFields(const Json &json, uint64_t version) {
  Manifest manifest;
  for (auto [name, digest] : digests) {
    const Json &fields = json.at("files").at(name);
    manifest.*digest = {toUnsigned(fields.at("bytes")),
                        fields.at("xxh3").get<std::string>()};
  }
  manifest.frozen.evaluates = json.at("evaluates").get<bool>();
  // Version 1 has neither this list nor any hash.
  manifest.frozen.isComplete = version > 1;
  if (manifest.frozen.isComplete)
    manifest.held = json.at("held").get<std::vector<std::string>>();
  for (const auto &[name, fields] :
       json.at("frozen").get_ref<const Json::object_t &>()) {
    FrozenIdentity &identity = manifest.frozen.tensors[name];
    identity.type = fields.at("type").get<std::string>();
    if (manifest.frozen.isComplete)
      identity.hash = fields.value("xxh3", "");
    for (const Json &element : fields.at("sample"))
      identity.sample.push_back(toUnsigned(element));
  }
  return manifest;
}

} // namespace

std::string printManifest(const Manifest &manifest) {
  Json json = {{"version", currentVersion},
               {"evaluates", manifest.frozen.evaluates},
               {"frozen", Json::object()},
               {"held", manifest.held}};
  for (auto [name, digest] : digests)
    json["files"][name] = {{"bytes", (manifest.*digest).bytes},
                           {"xxh3", (manifest.*digest).hash}};
  for (const auto &[name, identity] : manifest.frozen.tensors)
    json["frozen"][name] = {{"type", identity.type},
                            {"xxh3", identity.hash},
                            {"sample", identity.sample}};
  return json.dump() + "\n";
}

Manifest readManifest(const InputFile &file) {
  const std::string &path = file.getPath().native();
  if (file.getSize() > maxManifestBytes)
    throw Error(QUIPC_INVALID_FILE, "'", path, "' is damaged: it has over ",
                maxManifestBytes, " bytes");
  std::string text = file.read(0, file.getSize());
  uint64_t version = 0;
  try {
    const Json json = parseJsonObject(text);
    version = toUnsigned(json.at("version"));
    if (version >= 1 && version <= currentVersion)
      return parseFields(json, version);
  } catch (const std::exception &error) {
    throw Error(QUIPC_INVALID_FILE, "'", path, "' is damaged: ", error.what());
  }
  throw Error(QUIPC_INVALID_FILE, "'", path, "' is of checkpoint version ",
              version, ", and this quipc reads up to version ", currentVersion,
              version > currentVersion ? ": use a newer quipc" : "");
}

} // namespace quipc::storage
