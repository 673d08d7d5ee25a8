#ifndef EXEC_OPS_TD
#define EXEC_OPS_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Exec_Dialect : Dialect {
  let name = "qexec";
  let cppNamespace = "::quipc::qexec";
  let summary = "One device's buffers, commands and kernels";
  let description = [{
    Commands say which buffers they read and write, and wait for nothing but the
    tokens that they name. The order of a function's commands is one valid
    schedule, from which `qexec-order-hazards` derives those tokens.
  }];
  let dependentDialects = ["::quipc::quip::QuipDialect"];
  let hasOperationAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

def Exec_Buffer : TypeDef<Exec_Dialect, "Buffer"> { let mnemonic = "buffer"; }
def Exec_Token : TypeDef<Exec_Dialect, "Token"> { let mnemonic = "token"; }

class Exec_Enum<string name, string summary, list<list<string>> cases>
    : I32EnumAttr<name, summary,
                  !foreach(i, !range(cases), I32EnumAttrCase<cases[i][0], i, cases[i][1]>)> {
  let cppNamespace = "::quipc::qexec";
}

def Exec_Level : Exec_Enum<"Level", "how often a kernel computes a value", [
  ["Element", "element"], ["Row", "row"], ["Column", "column"]]>;
def Exec_Combiner : Exec_Enum<"Combiner", "reduction", [
  ["Sum", "sum"], ["Max", "max"], ["Min", "min"]]>;
def Exec_Space : Exec_Enum<"Space", "where a buffer lies", [["Device", "device"], ["Host", "host"]]>;

class Exec_Attr<string name, string keyword> : AttrDef<Exec_Dialect, name> {
  let mnemonic = keyword;
  let assemblyFormat = "`<` struct(params) `>`";
}

def Exec_PointerAttr : Exec_Attr<"Pointer", "pointer"> {
  let summary = "At byte `at` of the arguments: the address `offset` bytes into that operand";
  let parameters = (ins "int64_t":$at, "int64_t":$operand, "int64_t":$offset);
}

def Exec_TensorMapAttr : Exec_Attr<"TensorMap", "tensor_map"> {
  let summary = "A TMA descriptor in the arguments, as the artifact's TensorMap describes";
  let parameters = (ins "PointerAttr":$data, "int64_t":$element_bytes, "int64_t":$swizzle_bytes,
                        "::mlir::DenseI64ArrayAttr":$extents, "::mlir::DenseI64ArrayAttr":$strides,
                        "::mlir::DenseI64ArrayAttr":$box);
}

def Exec_ArgumentsAttr : Exec_Attr<"Arguments", "arguments"> {
  let summary = "A kernel's first parameter, as the artifact's Arguments describes";
  let description = "`fields` are the pointers and the tensor maps that the runtime fills in.";
  let parameters = (ins "::mlir::DenseElementsAttr":$bytes, "::mlir::ArrayAttr":$fields,
                        "::mlir::DenseI64ArrayAttr":$passed);
}

def Exec_WorkAttr : Exec_Attr<"Work", "work"> {
  let summary = "What a launch does for a library op: its row in a profile, and its predicted time";
  let parameters = (ins StringRefParameter<>:$op, StringRefParameter<>:$kind, StringRefParameter<>:$name,
                        "int64_t":$bytes, "int64_t":$flops, "::mlir::Type":$element, "int64_t":$nanoseconds);
}

def Exec_CommandOpInterface : OpInterface<"CommandOpInterface"> {
  let cppNamespace = "::quipc::qexec";
  let description = [{
    A node of the graph. Its memory effects are on views, and include those of
    the commands that it holds, which run one after another.
  }];
  let methods = [
    InterfaceMethod<"The commands to wait for.", "::mlir::Operation::operand_range", "getAfter">,
    InterfaceMethod<"The same, to edit.", "::mlir::MutableOperandRange", "getAfterMutable">
  ];
}

class Exec_Op<string mnemonic, list<Trait> traits = []> : Op<Exec_Dialect, mnemonic, traits>;

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

def Exec_BufferOp : Exec_Op<"buffer"> {
  let summary = "Bytes at `offset` in `segment`";
  let description = [{
    Without a place it is a temporary, which `qexec-pack-buffers` puts in the
    arena of its `space`: the device's memory, or pinned memory on the host that
    the device can address. One that `borrows` lies in a state's memory instead.
    With `per_micro_batch`, `qexec-expand-programs` moves it on by its own size for
    each micro-batch.
  }];
  let arguments = (ins SI64Attr:$bytes, OptionalAttr<SI64Attr>:$segment, OptionalAttr<SI64Attr>:$offset,
                       DefaultValuedAttr<Exec_Space, "::quipc::qexec::Space::Device">:$space,
                       UnitAttr:$per_micro_batch, UnitAttr:$borrows);
  let results = (outs Exec_Buffer:$result);
  let assemblyFormat = [{
    $bytes (`on` $space^)? (`in` $segment^ `at` $offset)? (`per_micro_batch` $per_micro_batch^)?
    (`borrows` $borrows^)? attr-dict
  }];
  let hasVerifier = 1;
}

def Exec_ViewOp : Exec_Op<"view", [Pure]> {
  let summary = "A buffer as a strided tensor";
  let arguments = (ins Exec_Buffer:$buffer);
  let results = (outs AnyStaticShapeMemRef:$result);
  let assemblyFormat = "$buffer attr-dict `:` type($result)";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Commands
//===----------------------------------------------------------------------===//

class Exec_Reads<Constraint type = AnyStaticShapeMemRef> : Arg<type, "", [MemRead]>;
class Exec_Writes<Constraint type = AnyStaticShapeMemRef> : Arg<type, "", [MemWrite]>;

def Exec_LaunchOp : Exec_Op<"launch", [AttrSizedOperandSegments, Exec_CommandOpInterface,
                                       DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs a kernel on its inputs, then its outputs";
  let arguments = (ins FlatSymbolRefAttr:$kernel, Exec_Reads<Variadic<AnyStaticShapeMemRef>>:$inputs,
                       Exec_Writes<Variadic<AnyStaticShapeMemRef>>:$outputs, Variadic<Exec_Token>:$after,
                       OptionalAttr<Exec_ArgumentsAttr>:$arguments, OptionalAttr<Exec_WorkAttr>:$work);
  let results = (outs Exec_Token:$token);
  let assemblyFormat = [{
    $kernel (`ins` `(` $inputs^ `:` type($inputs) `)`)? `outs` `(` $outputs `:` type($outputs) `)`
    (`after` `(` $after^ `)`)? attr-dict
  }];
}

def Exec_CallOp : Exec_Op<"call", [AttrSizedOperandSegments, Exec_CommandOpInterface, NoTerminator]> {
  let summary = "Runs a library op on tensors in memory";
  let description = [{
    The body is that op alone. Its operands are the body's arguments, which lie
    in `inputs`, and its results go to `outputs`.

    The commands of the `epilogue` follow it, and a provider may run some or all
    of them inside its kernel. `qexec-select-kernels` leaves only calls without
    one, which name the `provider` whose library the runtime calls.
  }];
  let arguments = (ins Exec_Reads<Variadic<AnyStaticShapeMemRef>>:$inputs,
                       Exec_Writes<Variadic<AnyStaticShapeMemRef>>:$outputs, Exec_Writes<>:$workspace,
                       Variadic<Exec_Token>:$after, OptionalAttr<StrAttr>:$provider);
  let results = (outs Exec_Token:$token);
  let regions = (region SizedRegion<1>:$bodyRegion, MaxSizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    ($provider^)? `ins` `(` $inputs `:` type($inputs) `)` `outs` `(` $outputs `:` type($outputs) `)`
    `workspace` `(` $workspace `:` type($workspace) `)` (`after` `(` $after^ `)`)? attr-dict-with-keyword
    $bodyRegion (`epilogue` $epilogue^)?
  }];
  let extraClassDeclaration = [{
    ::quipc::quip::LibraryOpInterface getOp() {
      return ::llvm::cast<::quipc::quip::LibraryOpInterface>(getBodyRegion().front().front());
    }
  }];
  let hasRegionVerifier = 1;
}

def Exec_ChoiceOp : Exec_Op<"choice", [Exec_CommandOpInterface, NoTerminator, NoRegionArguments]> {
  let summary = "Runs the commands of one of its regions, which all compute the same";
  let description = [{
    The runtime leaves out the alternatives that its card cannot run. Of the rest
    it takes the first, or with `timed` the one that it measures to be fastest.
  }];
  let arguments = (ins Variadic<Exec_Token>:$after, UnitAttr:$timed);
  let results = (outs Exec_Token:$token);
  let regions = (region VariadicRegion<SizedRegion<1>>:$alternatives);
  let assemblyFormat = "(`timed` $timed^)? (`after` `(` $after^ `)`)? attr-dict-with-keyword $alternatives";
  let hasRegionVerifier = 1;
}

def Exec_HostCopyOp : Exec_Op<"host_copy", [Exec_CommandOpInterface, AllTypesMatch<["source", "destination"]>]> {
  let summary = "Copies bytes to the host's memory or back, beside the kernels";
  let description = [{
    The copies of one direction run in order. The kernels are predicted to wait
    `stall` nanoseconds for this one.
  }];
  let arguments = (ins Exec_Reads<>:$source, Exec_Writes<>:$destination, Variadic<Exec_Token>:$after,
                       DefaultValuedAttr<SI64Attr, "0">:$stall);
  let results = (outs Exec_Token:$token);
  let assemblyFormat = "$source `to` $destination `:` type($source) (`after` `(` $after^ `)`)? attr-dict";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Links: commands that wait for other devices or ranks. They run in order.
//===----------------------------------------------------------------------===//

class Exec_LinkOp<string mnemonic, dag operands, string format>
    : Exec_Op<mnemonic, [Exec_CommandOpInterface]> {
  let arguments = !con(operands, (ins Variadic<Exec_Token>:$after));
  let results = (outs Exec_Token:$token);
  let assemblyFormat = format # " `(` $data `:` type($data) `)` (`after` `(` $after^ `)`)? attr-dict";
}

def Exec_SendOp : Exec_LinkOp<"send",
    (ins Exec_Reads<>:$data, SI64Attr:$channel, SI64Attr:$phase, OptionalAttr<SI64Attr>:$micro_batch),
    "$channel `phase` $phase"> {
  let summary = "Waits for a free slot of the channel, and copies into it";
}

def Exec_ReceiveOp : Exec_LinkOp<"receive",
    (ins Exec_Writes<>:$data, SI64Attr:$channel, SI64Attr:$phase, OptionalAttr<SI64Attr>:$micro_batch),
    "$channel `phase` $phase"> {
  let summary = "Waits for the channel's oldest slot, copies from it, and frees it";
}

def Exec_AllReduceOp : Exec_LinkOp<"all_reduce",
    (ins Arg<AnyStaticShapeMemRef, "", [MemRead, MemWrite]>:$data, Exec_Combiner:$combiner), "$combiner"> {
  let summary = "Combines data with that of the same device of all other ranks";
}

class Exec_ShardLinkOp<string mnemonic> : Exec_Op<mnemonic, [Exec_CommandOpInterface]> {
  let arguments = (ins Exec_Reads<>:$source, Exec_Writes<>:$destination, Variadic<Exec_Token>:$after);
  let results = (outs Exec_Token:$token);
  let assemblyFormat = [{
    `(` $source `:` type($source) `)` `to` `(` $destination `:` type($destination) `)`
    (`after` `(` $after^ `)`)? attr-dict
  }];
}

def Exec_AllGatherOp : Exec_ShardLinkOp<"all_gather"> {
  let summary = "Joins the sources of the same device of all ranks";
}

def Exec_ReduceScatterOp : Exec_ShardLinkOp<"reduce_scatter"> {
  let summary = "Gives each rank its share of the sum of all ranks' sources";
}

def Exec_AgreeOp : Exec_LinkOp<"agree", (ins Arg<MemRefOf<[F64]>, "", [MemRead, MemWrite]>:$data), ""> {
  let summary = "A `quip.agree`";
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

def Exec_KernelOp : Exec_Op<"kernel", [Symbol, IsolatedFromAbove, SingleBlock, NoTerminator]> {
  let summary = "Scalar code for each of `rows` x `columns` positions";
  let description = [{
    The body's arguments are the row, the column, the band (row / chunk), and a
    flat memref for each operand. It holds `arith` and `math` ops and the ops
    below, and says nothing of threads or loops: each emitter chooses those.
    A position's loads all precede its stores, so an output may share the memory
    of an input that is read only where the output is written. With
    `wide_indices`, positions need 64 bits.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, SI64Attr:$rows, SI64Attr:$columns,
                       SI64Attr:$chunk, UnitAttr:$wide_indices);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $sym_name `rows` $rows `columns` $columns `chunk` $chunk attr-dict-with-keyword $bodyRegion
  }];
  let extraClassDeclaration = [{
    static constexpr unsigned kNumPositions = 3;
    ::mlir::Value getRow() { return getBody()->getArgument(0); }
    ::mlir::Value getColumn() { return getBody()->getArgument(1); }
    ::mlir::Value getBand() { return getBody()->getArgument(2); }
    ::mlir::Block::BlockArgListType getMemrefs() {
      return getBody()->getArguments().drop_front(kNumPositions);
    }
  }];
  let hasRegionVerifier = 1;
}

def Exec_ExternalKernelOp : Exec_Op<"external_kernel", [Symbol]> {
  let summary = "A kernel whose text a provider supplies";
  let description = [{
    `entry` is a function in `source`, which may include "Prelude.h" and the files
    of kernels/. The numbers are those of the artifact's Kernel. A `specific` one
    uses what only cards of the target's own capability have, as "sm_90a" does.
    With `contracts`, multiplications and additions may be fused.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, StrAttr:$entry, StrAttr:$source, SI64Attr:$blocks,
                       SI64Attr:$threads, SI64Attr:$shared_bytes, SI64Attr:$resident_cluster,
                       UnitAttr:$specific, UnitAttr:$awaits_producers, UnitAttr:$contracts);
  let assemblyFormat = "$sym_name $entry `blocks` $blocks `threads` $threads attr-dict";
}

def Exec_Scalar : AnyTypeOf<[AnySignlessInteger, AnyFloat]>;

class Exec_IndexedOp<string mnemonic, list<Trait> traits = []>
    : Exec_Op<mnemonic, traits # [HasParent<"KernelOp">]> {
  // The map's dimensions are `indices`: the kernel's positions, or clamped data.
  dag position = (ins AffineMapAttr:$map, Variadic<Index>:$indices);
  let hasVerifier = 1;
}

class Exec_ElementOf<string value> : TypesMatchWith<"is the memref's element type", "memref", value,
    "::llvm::cast<::mlir::MemRefType>($_self).getElementType()">;

def Exec_PositionOp : Exec_IndexedOp<"position", [Pure]> {
  let summary = "A position, as data";
  let arguments = position;
  let results = (outs I64:$result);
  let assemblyFormat = "$map `(` $indices `)` attr-dict";
}

def Exec_BelowOp : Exec_IndexedOp<"below", [Pure]> {
  let summary = "Whether a position is less than `bound`";
  let arguments = !con(position, (ins SI64Attr:$bound));
  let results = (outs I1:$result);
  let assemblyFormat = "$bound `,` $map `(` $indices `)` attr-dict";
}

def Exec_ClampOp : Exec_Op<"clamp", [Pure, HasParent<"KernelOp">]> {
  let summary = "Data, as a position in [0, size)";
  let arguments = (ins I64:$input, SI64Attr:$size);
  let results = (outs Index:$result);
  let assemblyFormat = "$input `to` $size attr-dict";
}

def Exec_LoadOp : Exec_IndexedOp<"load", [Pure, AttrSizedOperandSegments, Exec_ElementOf<"result">]> {
  let summary = "An element of an input; zero where `guard` is false";
  let arguments = !con((ins MemRefRankOf<[Exec_Scalar], [1]>:$memref), position, (ins Optional<I1>:$guard));
  let results = (outs Exec_Scalar:$result);
  let assemblyFormat = "$memref `[` $map `(` $indices `)` `]` (`if` $guard^)? attr-dict `:` type($memref)";
}

def Exec_StoreOp : Exec_Op<"store", [HasParent<"KernelOp">, Exec_ElementOf<"value">]> {
  let summary = "Writes the output's element for this position, row, or column of this band";
  let description = "With `position`, a map of the row and the column, the element goes there instead.";
  let arguments = (ins Exec_Level:$level, Exec_Scalar:$value,
                       Exec_Writes<MemRefRankOf<[Exec_Scalar], [1]>>:$memref,
                       OptionalAttr<AffineMapAttr>:$position);
  let assemblyFormat = "$level $value `,` $memref attr-dict `:` type($memref)";
}

def Exec_AccumulateOp : Exec_IndexedOp<"accumulate", [Exec_ElementOf<"value">]> {
  let summary = "Adds to an element that other rows of this band and column may add to as well";
  let description = [{
    With `ordered` the rows add in order; otherwise the order may differ by run.
  }];
  let arguments = !con((ins AnyTypeOf<[F32, F64]>:$value, Exec_Writes<MemRefRankOf<[F32, F64], [1]>>:$memref),
                       position, (ins UnitAttr:$ordered));
  let assemblyFormat = "$value `,` $memref `[` $map `(` $indices `)` `]` attr-dict `:` type($memref)";
}

def Exec_ReduceOp : Exec_Op<"reduce", [Pure, HasParent<"KernelOp">, AllTypesMatch<["input", "result"]>]> {
  let summary = "Combines a value over this row, or over this column of this band";
  let description = [{
    A row's result may feed anything. A column's feeds only stores of that level.
  }];
  let arguments = (ins Exec_Level:$level, Exec_Combiner:$combiner, AnyTypeOf<[I64, F32, F64]>:$input);
  let results = (outs AnyTypeOf<[I64, F32, F64]>:$result);
  let assemblyFormat = "$level $combiner $input attr-dict `:` type($result)";
  let hasVerifier = 1;
  let extraClassDeclaration = "bool isOverRow() { return getLevel() == Level::Row; }";
}

#endif // EXEC_OPS_TD
