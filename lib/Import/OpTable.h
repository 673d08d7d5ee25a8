//===- OpTable.h - The ATen ops that can be imported ------------*- C++ -*-===//

#ifndef QUIPC_LIB_IMPORT_OPTABLE_H
#define QUIPC_LIB_IMPORT_OPTABLE_H

#include "ExportedProgram.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/LogicalResult.h"

namespace quipc::importer {

class Call;

/// What CUDA autocast does to an op's f16, bf16 and f32 tensors.
enum class Autocast : uint8_t { None, Lower, Fp32, Widest };

struct Parameter {
  /// A signature spells these as they are written here.
  enum class Kind : uint8_t {
    Tensor,
    FloatTensor,
    /// Integers other than bool.
    IndexTensor,
    /// May have no elements.
    AnyTensor,
    Tensors,
    AnyTensors,
    /// May hold None.
    OptionalTensors,
    /// A tensor or number that broadcasts and promotes with the other operands.
    Operand,
    /// An Operand that also makes integers promote to floats.
    FloatOperand,
    /// Broadcasts with the operands, and takes their type.
    Filler,
    /// A bool tensor that broadcasts with the operands.
    Mask,
    Number,
    Int,
    Ints,
    Floats,
    /// A dimension of the first parameter. Rules see it counted from 0.
    Dim,
    /// Distinct dimensions.
    Dims,
    Bool,
    String,
    ScalarType,
    /// Must be strided.
    Layout,
    /// Cannot change a value: a device, a memory format, `non_blocking`.
    Hint
  };

  Kind kind;
  llvm::StringRef name;
  bool isOptional = false;
  Argument defaultValue;
};

using Rule = llvm::LogicalResult (*)(Call &);

struct OpDefinition {
  std::vector<Parameter> parameters;
  Rule rule;
  Autocast autocast;
  llvm::StringRef family;
};

class OpTable {
public:
  struct Match {
    const OpDefinition *definition = nullptr;
    /// The rule's result is to be written to the first argument.
    bool inPlace = false;
  };

  static const OpTable &get();

  /// `names` is like "sub subtract", for all overloads, or like "max.other".
  /// `signature` is like "Tensor self, Dim dim=-1, ScalarType? dtype". Graphs
  /// name their arguments, so one signature can serve several overloads.
  void add(llvm::StringRef names, const llvm::Twine &signature, Rule rule,
           Autocast autocast = Autocast::None);

  /// Finds "aten.add.Tensor", and "aten.add_.Tensor" as its in-place variant.
  /// quipc's own ops are added as "quipc::decode".
  Match find(llvm::StringRef target) const;

  void print(llvm::raw_ostream &out) const;

private:
  const OpDefinition *findOverload(llvm::StringRef name,
                                   llvm::StringRef overload) const;

  /// Of the ops that are being added.
  llvm::StringRef family;
  llvm::BumpPtrAllocator signatures;
  llvm::StringMap<OpDefinition> definitions;
};

void addActivations(OpTable &table);
void addArithmetic(OpTable &table);
void addChecks(OpTable &table);
void addConvolutions(OpTable &table);
void addCustomGradients(OpTable &table);
void addExperts(OpTable &table);
void addFactories(OpTable &table);
void addIndexing(OpTable &table);
void addLayers(OpTable &table);
void addLosses(OpTable &table);
void addNormalization(OpTable &table);
void addPooling(OpTable &table);
void addProducts(OpTable &table);
void addQuantization(OpTable &table);
void addRandom(OpTable &table);
void addRearrangements(OpTable &table);
void addRecurrences(OpTable &table);
void addReductions(OpTable &table);
void addResampling(OpTable &table);
void addScans(OpTable &table);
void addSpecial(OpTable &table);
void addViews(OpTable &table);
void addWindows(OpTable &table);

} // namespace quipc::importer

#endif // QUIPC_LIB_IMPORT_OPTABLE_H
