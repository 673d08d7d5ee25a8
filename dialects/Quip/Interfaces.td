#ifndef QUIP_INTERFACES_TD
#define QUIP_INTERFACES_TD

// What passes ask of an op. A method without a default must be written, or the
// compiler does not link.

include "mlir/IR/OpBase.td"

class Quip_Trait<string name> : NativeOpTrait<name> { let cppNamespace = "::quipc::quip"; }

// Interfaces.h says what these mean.
def Quip_Bilinear : Quip_Trait<"Bilinear">;
def Quip_Collective : Quip_Trait<"Collective">;
def Quip_SpecialFunction : Quip_Trait<"SpecialFunction">;

def Quip_DimensionRuleInterface : OpInterface<"DimensionRuleInterface"> {
  let cppNamespace = "::quipc::quip";
  let description = [{
    How an op can be taken apart, over micro-batches or ranks.
    Every op with a result has this interface or the trait `Elementwise`.
  }];
  let methods = [
    InterfaceMethod<"The dimensions along which its work can be divided.",
                    "::quipc::quip::DimensionRule", "getDimensionRule">
  ];
}

def Quip_LibraryOpInterface : OpInterface<"LibraryOpInterface", [Quip_DimensionRuleInterface]> {
  let cppNamespace = "::quipc::quip";
  let description = [{
    An op that runs by itself, on tensors in memory, in a kernel that a provider
    supplies. Its results are dense.
  }];
  let methods = [
    InterfaceMethod<[{
      Whether its kernels can read that operand with these strides. It may change
      the strides of dimensions of size 1.
    }], "bool", "acceptLayout", (ins "unsigned":$operand, "::quipc::StridedLayout &":$layout)>,
    InterfaceMethod<"What it computes, for the cost model.", "::quipc::quip::Arithmetic", "getArithmetic">,
    InterfaceMethod<[{
      How many times as long as itself its backward pass takes, if the operands
      with `wanted[i]` need gradients.
    }], "double", "getBackwardCost", (ins "::llvm::ArrayRef<bool>":$wanted)>,
    InterfaceMethod<"The scratch memory of its usual kernel. A provider may ask for more.",
                    "int64_t", "getWorkspaceBytes">,
    InterfaceMethod<"The operand, of its result's type, in whose memory it can work.",
                    "::mlir::OpOperand *", "getInPlaceOperand", (ins), "", "return nullptr;">,
    InterfaceMethod<[{
      Whether any layout that it accepts is as good as a dense one. A computed
      operand is then stored once for all the ops that read views of it.
    }], "bool", "sharesOperands", (ins), "", "return false;">,
    InterfaceMethod<"Its kind in a profile.", "::llvm::StringRef", "getProfileKind", (ins), "",
                    "return $_op->getName().stripDialect();">,
    InterfaceMethod<"Its name in a profile.", "std::string", "describe", (ins), "",
                    [{ return ::quipc::quip::describeShapes($_op->getOperands(), ", "); }]>
  ];
}

def Quip_HasDimensionRule : DeclareOpInterfaceMethods<Quip_DimensionRuleInterface>;

class Quip_Library<list<string> overridden = []>
    : TraitList<[Quip_HasDimensionRule, DeclareOpInterfaceMethods<Quip_LibraryOpInterface, overridden>]>;

#endif // QUIP_INTERFACES_TD
