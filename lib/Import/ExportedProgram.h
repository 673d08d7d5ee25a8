//===- ExportedProgram.h - torch.export's serialized graph ------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_EXPORTEDPROGRAM_H
#define QUIPC_LIB_IMPORT_EXPORTEDPROGRAM_H

#include "Limits.h"
#include "dialects/Quip/StridedLayout.h"
#include "llvm/Support/JSON.h"

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace quipc::importer {

/// The product of `shape`, unless a size is negative or the product too large.
std::optional<int64_t> countElements(llvm::ArrayRef<int64_t> shape);

/// One past the last element that a record's layout reaches.
int64_t endOf(const StridedLayout &layout);

/// What the export recorded about a tensor.
struct TensorRecord {
  /// For a float that the graph computes, this reflects CPU autocast.
  int64_t scalarType = 0;
  StridedLayout layout;
  /// Some size is a symbol, so `layout` means nothing.
  bool isDynamic = false;
  bool isStrided = true;
  bool requiresGrad = false;
  std::string device;

  bool isEmpty() const {
    return !isDynamic && llvm::is_contained(layout.shape, 0);
  }
};

struct Graph;

struct Argument {
  enum class Kind : uint8_t {
    None,
    Tensor,
    Tensors,
    Bool,
    Int,
    Float,
    Ints,
    Floats,
    String,
    ScalarType,
    Layout,
    Graph,
    /// A Python number that is known only at run time.
    Symbolic,
    Other
  };

  bool isNumber() const {
    return kind == Kind::Bool || kind == Kind::Int || kind == Kind::Float;
  }

  Kind kind = Kind::None;
  int64_t integer = 0;
  /// Also set for Bool and Int.
  double number = 0;
  std::string text;
  /// Of tensors. None in a list has an empty name.
  std::vector<std::string> names;
  std::vector<int64_t> integers;
  /// Also set for Ints.
  std::vector<double> numbers;
  std::shared_ptr<Graph> graph;
};

struct NamedArgument {
  std::string name;
  Argument argument;
};

struct Node {
  /// Without "torch.ops.": "aten.add.Tensor".
  std::string target;
  std::vector<NamedArgument> inputs;
  std::vector<Argument> outputs;
  std::string stackTrace;
  std::string moduleStack;
  /// The torch function that the Python code called.
  std::string torchFunction;
};

struct Graph {
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
  std::vector<Node> nodes;
  std::map<std::string, TensorRecord> tensors;
};

struct InputSpec {
  enum class Kind : uint8_t {
    UserTensor,
    Parameter,
    BufferOrConstant,
    /// A Python value that the export wrote into the graph.
    Literal
  };

  Kind kind = Kind::Literal;
  /// The tensor's name in the graph.
  std::string placeholder;
  /// The tensor's name in the module.
  std::string name;
};

struct ExportedProgram {
  Graph graph;
  std::vector<InputSpec> inputs;
};

bool fromJSON(const llvm::json::Value &json, TensorRecord &record,
              llvm::json::Path path);
bool fromJSON(const llvm::json::Value &json, Graph &graph,
              llvm::json::Path path);
bool fromJSON(const llvm::json::Value &json, ExportedProgram &program,
              llvm::json::Path path);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_EXPORTEDPROGRAM_H
