//===- ExportedProgram.cpp - torch.export's serialized graph --------------===//
//
// The format is defined by torch/_export/serde/schema.py.
//
//===----------------------------------------------------------------------===//

#include "ExportedProgram.h"

#include "ProgramPieces.h"
#include "quipc/Support/JsonText.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using llvm::StringRef;
using llvm::json::ObjectMapper;
using llvm::json::Path;
using Json = llvm::json::Value;

namespace quipc::importer {

constexpr int64_t kSchemaMajor = 8;
constexpr int64_t kStridedLayout = 7;

std::optional<int64_t> countElements(llvm::ArrayRef<int64_t> shape) {
  int64_t count = 1;
  for (int64_t size : shape)
    if (size < 0 || llvm::MulOverflow(count, size, count) ||
        count > kMaxElements)
      return std::nullopt;
  return count;
}

int64_t endOf(const StridedLayout &layout) {
  int64_t end = layout.offset + 1;
  for (auto [size, stride] : llvm::zip(layout.shape, layout.strides))
    end += (size - 1) * stride;
  return end;
}

/// So that no product of the sizes and strides can overflow, even where another
/// size is 0.
static bool isWithinLimits(const StridedLayout &layout) {
  int64_t count = 1;
  for (auto [size, stride] : llvm::zip(layout.shape, layout.strides)) {
    count = countElements({count, size == 0 ? 1 : size}).value_or(-1);
    if (count < 0 || !countElements({std::max<int64_t>(size, 1), stride}))
      return false;
  }
  return countElements(layout.offset).has_value();
}

static bool reject(Path path, llvm::StringLiteral reason) {
  path.report(reason);
  return false;
}

namespace {

/// One of the schema's unions: an object with one field.
struct Variant {
  StringRef tag;
  const Json *value = nullptr;
};

bool fromJSON(const Json &json, Variant &variant, Path path) {
  const llvm::json::Object *object = json.getAsObject();
  if (!object || object->size() != 1)
    return reject(path, "expected an object with one field");
  variant = {object->begin()->first, &object->begin()->second};
  return true;
}

/// Any value, left unparsed.
struct Subtree {
  const Json *value = nullptr;
};

bool fromJSON(const Json &json, Subtree &subtree, Path) {
  subtree.value = &json;
  return true;
}

struct SymInt {
  std::optional<int64_t> known;
};

bool fromJSON(const Json &json, SymInt &size, Path path) {
  Variant variant;
  if (!fromJSON(json, variant, path))
    return false;
  return variant.tag != "as_int" ||
         llvm::json::fromJSON(*variant.value, size.known.emplace(), path);
}

/// A TensorArgument or an OptionalTensorArgument.
struct TensorName {
  std::string name;
};

bool fromJSON(const Json &json, TensorName &tensor, Path path) {
  Variant variant;
  if (!fromJSON(json, variant, path))
    return false;
  if (variant.tag == "as_none")
    return true;
  ObjectMapper fields(variant.tag == "as_tensor" ? *variant.value : json, path);
  return fields && fields.map("name", tensor.name);
}

} // namespace

bool fromJSON(const Json &json, TensorRecord &record, Path path) {
  std::vector<SymInt> sizes, strides;
  SymInt offset;
  Subtree device;
  int64_t layout = 0;
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("dtype", record.scalarType) ||
      !fields.map("sizes", sizes) || !fields.map("strides", strides) ||
      !fields.map("storage_offset", offset) || !fields.map("layout", layout) ||
      !fields.map("requires_grad", record.requiresGrad) ||
      !fields.map("device", device))
    return false;
  ObjectMapper deviceFields(*device.value, path.field("device"));
  if (!deviceFields || !deviceFields.map("type", record.device))
    return false;

  record.isStrided = layout == kStridedLayout;
  if (!record.isStrided)
    strides = sizes;
  if (sizes.size() != strides.size() || sizes.size() > kMaxRank)
    return reject(path, "expected at most 64 sizes, and as many strides");
  for (auto [size, stride] : llvm::zip(sizes, strides)) {
    record.isDynamic |= !size.known || !stride.known;
    record.layout.shape.push_back(size.known.value_or(1));
    record.layout.strides.push_back(stride.known.value_or(1));
  }
  record.layout.offset = offset.known.value_or(0);
  return isWithinLimits(record.layout) ||
         reject(path,
                "sizes are negative or too large: the limit is 2^48 elements");
}

static bool parseFloat(const Json &json, double &number, Path path) {
  // JSON has no numbers for Infinity and NaN.
  if (std::optional<StringRef> text = json.getAsString())
    return llvm::to_float(*text, number) || reject(path, "expected number");
  return llvm::json::fromJSON(json, number, path);
}

static bool parseFloats(const Json &json, std::vector<double> &numbers,
                        Path path) {
  const llvm::json::Array *array = json.getAsArray();
  if (!array)
    return reject(path, "expected array");
  return llvm::all_of(*array, [&](const Json &item) {
    return parseFloat(item, numbers.emplace_back(), path);
  });
}

static bool fromJSON(const Json &json, Argument &argument, Path parent) {
  using Kind = Argument::Kind;
  Variant variant;
  if (!fromJSON(json, variant, parent))
    return false;
  Path path = parent.field(variant.tag);
  const Json &value = *variant.value;
  argument.kind =
      llvm::StringSwitch<Kind>(variant.tag)
          .Case("as_none", Kind::None)
          .Cases({"as_tensor", "as_optional_tensor"}, Kind::Tensor)
          .Cases({"as_tensors", "as_optional_tensors"}, Kind::Tensors)
          .Case("as_bool", Kind::Bool)
          .Case("as_int", Kind::Int)
          .Case("as_float", Kind::Float)
          .Case("as_ints", Kind::Ints)
          .Case("as_floats", Kind::Floats)
          .Case("as_string", Kind::String)
          .Case("as_scalar_type", Kind::ScalarType)
          .Case("as_layout", Kind::Layout)
          .Case("as_graph", Kind::Graph)
          .StartsWith("as_sym_", Kind::Symbolic)
          .Default(Kind::Other);

  switch (argument.kind) {
  case Kind::Tensor: {
    TensorName tensor;
    if (!fromJSON(value, tensor, path))
      return false;
    if (tensor.name.empty())
      argument.kind = Kind::None;
    else
      argument.names.push_back(tensor.name);
    return true;
  }
  case Kind::Tensors: {
    std::vector<TensorName> tensors;
    if (!llvm::json::fromJSON(value, tensors, path))
      return false;
    for (TensorName &tensor : tensors)
      argument.names.push_back(std::move(tensor.name));
    return true;
  }
  case Kind::Bool: {
    bool flag = false;
    if (!llvm::json::fromJSON(value, flag, path))
      return false;
    argument.integer = flag;
    argument.number = flag;
    return true;
  }
  case Kind::Int:
  case Kind::ScalarType:
    if (!llvm::json::fromJSON(value, argument.integer, path))
      return false;
    argument.number = static_cast<double>(argument.integer);
    return true;
  case Kind::Layout:
    if (value.getAsInteger() != kStridedLayout)
      argument.kind = Kind::Other;
    return true;
  case Kind::Float:
    return parseFloat(value, argument.number, path);
  case Kind::Ints:
    return llvm::json::fromJSON(value, argument.integers, path) &&
           parseFloats(value, argument.numbers, path);
  case Kind::Floats:
    return parseFloats(value, argument.numbers, path);
  case Kind::String:
    return llvm::json::fromJSON(value, argument.text, path);
  case Kind::Graph: {
    argument.graph = std::make_shared<Graph>();
    Subtree graph;
    ObjectMapper fields(value, path);
    return fields && fields.map("graph", graph) &&
           fromJSON(*graph.value, *argument.graph, path.field("graph"));
  }
  case Kind::None:
  case Kind::Symbolic:
  case Kind::Other:
    return true;
  }
  llvm_unreachable("unknown kind of argument");
}

static bool fromJSON(const Json &json, NamedArgument &input, Path path) {
  ObjectMapper fields(json, path);
  return fields && fields.map("name", input.name) &&
         fields.map("arg", input.argument);
}

static bool fromJSON(const Json &json, Node &node, Path path) {
  Subtree metadata;
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("target", node.target) ||
      !fields.map("inputs", node.inputs) ||
      !fields.map("outputs", node.outputs) || !fields.map("metadata", metadata))
    return false;
  if (StringRef target = node.target; target.consume_front("torch.ops."))
    node.target = target.str();
  ObjectMapper notes(*metadata.value, path.field("metadata"));
  return notes && notes.mapOptional("stack_trace", node.stackTrace) &&
         notes.mapOptional("nn_module_stack", node.moduleStack) &&
         notes.mapOptional("torch_fn", node.torchFunction);
}

bool fromJSON(const Json &json, Graph &graph, Path path) {
  ObjectMapper fields(json, path);
  if (!fields)
    return false;
  const llvm::json::Array *nodes = json.getAsObject()->getArray("nodes");
  if (nodes && std::cmp_greater(nodes->size(), kMaxNodes))
    return reject(path, "more calls than the limit of 200,000");
  return fields.map("inputs", graph.inputs) &&
         fields.map("outputs", graph.outputs) &&
         fields.map("nodes", graph.nodes) &&
         fields.map("tensor_values", graph.tensors);
}

static bool fromJSON(const Json &json, InputSpec &spec, Path parent) {
  Variant variant;
  if (!fromJSON(json, variant, parent))
    return false;
  Path path = parent.field(variant.tag);
  ObjectMapper fields(*variant.value, path);
  if (!fields)
    return false;
  auto parseState = [&](InputSpec::Kind kind, llvm::StringLiteral nameField) {
    TensorName placeholder;
    if (!fields.map("arg", placeholder) || !fields.map(nameField, spec.name))
      return false;
    spec.kind = kind;
    spec.placeholder = placeholder.name;
    return true;
  };
  if (variant.tag == "parameter")
    return parseState(InputSpec::Kind::Parameter, "parameter_name");
  if (variant.tag == "buffer")
    return parseState(InputSpec::Kind::BufferOrConstant, "buffer_name");
  if (variant.tag == "tensor_constant")
    return parseState(InputSpec::Kind::BufferOrConstant,
                      "tensor_constant_name");
  if (variant.tag == "constant_input")
    return true;
  if (variant.tag != "user_input")
    return reject(path, "script objects and effect tokens are not supported");

  Argument argument;
  if (!fields.map("arg", argument))
    return false;
  if (argument.kind == Argument::Kind::Tensor) {
    spec.kind = InputSpec::Kind::UserTensor;
    spec.name = spec.placeholder = argument.names.front();
  }
  return true;
}

bool fromJSON(const Json &json, ExportedProgram &program, Path path) {
  Subtree version, module, signature;
  ObjectMapper fields(json, path);
  if (!fields || !fields.map("schema_version", version))
    return false;
  int64_t major = 0;
  ObjectMapper versionFields(*version.value, path.field("schema_version"));
  if (!versionFields || !versionFields.map("major", major))
    return false;
  if (major != kSchemaMajor)
    return reject(path.field("schema_version"),
                  "expected major version 8, which torch 2.11 writes");

  if (!fields.map("graph_module", module))
    return false;
  Path modulePath = path.field("graph_module");
  ObjectMapper moduleFields(*module.value, modulePath);
  if (!moduleFields || !moduleFields.map("graph", program.graph) ||
      !moduleFields.map("signature", signature))
    return false;
  std::vector<Variant> outputs;
  Path signaturePath = modulePath.field("signature");
  ObjectMapper signatureFields(*signature.value, signaturePath);
  if (!signatureFields || !signatureFields.map("input_specs", program.inputs) ||
      !signatureFields.map("output_specs", outputs))
    return false;
  for (const Variant &output : outputs)
    if (output.tag != "user_output")
      return reject(signaturePath.field("output_specs"),
                    "run_decompositions() erases no_grad regions, so export "
                    "without it: the graph is functionalized");
  return true;
}

template <typename T>
static bool parsePiece(const llvm::Twine &text, T &result) {
  std::optional<Json> json = llvm::expectedToOptional(parseJson(text.str()));
  Path::Root errors;
  return json && fromJSON(*json, result, errors);
}

static StringRef between(const char *begin, const char *end) {
  return {begin, static_cast<size_t>(end - begin)};
}

static bool parseNodes(StringRef run, std::vector<Node> &nodes);

/// Parses `text`, which has `graph` at `keys`, without holding all of that as
/// JSON.
template <typename T>
static bool parseAround(StringRef text, llvm::SmallVector<StringRef> keys,
                        T &result, Graph &graph) {
  keys.push_back("nodes");
  auto nodes = sliceJson(text, keys);
  keys.back() = "tensor_values";
  auto tensors = sliceJson(text, keys);
  if (nodes.empty() || tensors.empty() ||
      tensors.front().begin() < nodes.back().end())
    return false;
  if (!parsePiece(between(text.begin(), nodes.front().begin()) +
                      between(nodes.back().end(), tensors.front().begin()) +
                      between(tensors.back().end(), text.end()),
                  result) ||
      !graph.nodes.empty() || !graph.tensors.empty())
    return false;
  for (StringRef run : nodes) {
    std::vector<Node> some;
    if (!parseNodes(run, some) ||
        std::cmp_greater(graph.nodes.size() + some.size(), kMaxNodes))
      return false;
    llvm::move(some, std::back_inserter(graph.nodes));
  }
  for (StringRef run : tensors) {
    std::map<std::string, TensorRecord> some;
    if (!parsePiece("{" + run + "}", some))
      return false;
    graph.tensors.merge(some);
    if (!some.empty())
      return false;
  }
  return true;
}

/// A region, such as one without autocast, may hold most of a graph in one
/// node. So its body is cut out, and parsed in pieces too.
static bool parseNodes(StringRef run, std::vector<Node> &nodes) {
  llvm::SmallVector<StringRef> bodies = findJsonObjects(run, "graph");
  std::string rest = "[";
  for (StringRef body : bodies) {
    rest += between(run.begin(), body.begin());
    rest += R"({"inputs":[],"outputs":[],"nodes":[],"tensor_values":{}})";
    run = between(body.end(), run.end());
  }
  if (!parsePiece(rest + run + "]", nodes))
    return false;
  llvm::SmallVector<Graph *> graphs;
  for (Node &node : nodes)
    for (NamedArgument &input : node.inputs)
      if (input.argument.graph)
        graphs.push_back(input.argument.graph.get());
  if (graphs.size() != bodies.size())
    return false;
  for (auto [body, graph] : llvm::zip_equal(bodies, graphs))
    if (sliceJson(body, {"nodes"}).empty()
            ? !parsePiece(body, *graph)
            : !parseAround(body, {}, *graph, *graph))
      return false;
  return true;
}

bool parseInPieces(StringRef text, ExportedProgram &program) {
  ExportedProgram parsed;
  if (!parseAround(text, {"graph_module", "graph"}, parsed, parsed.graph))
    return false;
  program = std::move(parsed);
  return true;
}

} // namespace quipc::importer
