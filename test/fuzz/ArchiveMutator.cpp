#include "ArchiveMutator.h"

#include "llvm/Support/JSON.h"

#include <minizip/zip.h>
#include <random>
#include <sys/mman.h>

using namespace llvm;

static std::optional<json::Value> parseTree(StringRef input) {
  if (!input.starts_with("{"))
    return std::nullopt;
  return expectedToOptional(json::parse(input));
}

static std::string print(const json::Value &value) {
  std::string text;
  raw_string_ostream(text) << value;
  return text;
}

const std::string &quipc::fuzz::writeArchive(StringRef input) {
  static const std::string path =
      "/proc/self/fd/" + std::to_string(memfd_create("archive", 0));
  std::optional<json::Value> tree = parseTree(input);
  if (!tree) {
    std::error_code error;
    raw_fd_ostream(path, error) << input;
    return path;
  }
  zipFile zip = zipOpen64(path.c_str(), APPEND_STATUS_CREATE);
  for (const auto &[name, contents] : *tree->getAsObject()) {
    std::string text = print(contents);
    zipOpenNewFileInZip(zip, ("root/" + name.str()).c_str(), nullptr, nullptr,
                        0, nullptr, 0, nullptr, /*method=*/0, /*level=*/0);
    zipWriteInFileInZip(zip, text.data(), text.size());
    zipCloseFileInZip(zip);
  }
  zipClose(zip, nullptr);
  return path;
}

namespace {
class TreeMutator {
public:
  TreeMutator(json::Value &root, unsigned seed) : random(seed) {
    collect(root, "");
  }

  void mutate() {
    if (places.empty())
      return;
    // Sizes, dimensions, arguments and op names lead further than the rest.
    Place place = pick(places);
    for (int tries = 0; tries < 6 && !isPromising(place.key); ++tries)
      place = pick(places);
    json::Value &value = *place.value;
    if (below(16) == 0)
      value = json::Value(*pick(places).value);
    else if (value.kind() == json::Value::Number && below(4) != 0)
      value = drawNumber();
    else if (std::optional<bool> flag = value.getAsBoolean())
      value = !*flag;
    else if (value.getAsArray() && below(4) != 0)
      resize(*value.getAsArray());
    else if (json::Object *fields = value.getAsObject();
             fields && !fields->empty() && below(8) == 0)
      fields->erase(std::next(fields->begin(), below(fields->size())));
    else
      value = json::Value(*pickAlike(place.key));
  }

private:
  struct Place {
    json::Value *value;
    StringRef key;
  };

  static bool isPromising(StringRef key) {
    return key.starts_with("as_") ||
           is_contained(
               {"arg", "inputs", "outputs", "sizes", "dtype", "target"}, key);
  }

  void collect(json::Value &parent, StringRef key) {
    auto add = [&](json::Value &child, StringRef childKey) {
      places.push_back({&child, childKey});
      collect(child, childKey);
    };
    if (json::Array *items = parent.getAsArray())
      for (json::Value &item : *items)
        add(item, key);
    if (json::Object *fields = parent.getAsObject())
      for (auto &[name, field] : *fields)
        add(field, name);
  }

  size_t below(size_t end) { return random() % end; }

  template <typename Items>
  auto pick(const Items &items) -> std::decay_t<decltype(items[0])> {
    return items[below(std::size(items))];
  }

  json::Value *pickAlike(StringRef key) {
    return pick(to_vector(make_filter_range(
                    places, [&](Place place) { return place.key == key; })))
        .value;
  }

  json::Value drawNumber() {
    constexpr int64_t integers[] = {
        64,        65,        4097,         1 << 20,   INT32_MAX, 1LL << 32,
        1LL << 47, 1LL << 62, -(1LL << 62), INT64_MAX, INT64_MIN};
    constexpr double reals[] = {0.5, -1.5, 1e-320, 1e19, -1e308};
    switch (below(8)) {
    case 0:
      return pick(reals);
    case 1:
    case 2:
    case 3:
      return pick(integers);
    default:
      return static_cast<int64_t>(below(18)) - 4;
    }
  }

  void resize(json::Array &items) {
    if (items.empty())
      return items.push_back(drawNumber());
    size_t index = below(items.size());
    if (below(2) == 0)
      items.push_back(json::Value(items[index]));
    else
      items.erase(items.begin() + index);
  }

  std::mt19937 random;
  std::vector<Place> places;
};
} // namespace

std::string quipc::fuzz::mutateTree(StringRef input, unsigned seed) {
  std::optional<json::Value> tree = parseTree(input);
  if (!tree)
    return "";
  TreeMutator(*tree, seed).mutate();
  return print(*tree);
}
