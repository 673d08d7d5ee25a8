"""Writes torch.export archives without torch, which takes seconds to import.

A test file defines its archives with `@case`, and `%python %s %t` writes each to `%t/NAME.pt2`.
Types are written as in MLIR: "2x3xf32", or "?x3xf32" for a symbolic size.
"""

import json
import math
import sys
import zipfile
from pathlib import Path

SCALAR_TYPES = {"ui8": 1, "i32": 4, "i64": 5, "f16": 6, "f32": 7, "f64": 8, "c64": 10, "i1": 12, "bf16": 13}


class Tensor(str):
    """The name of a tensor in a graph."""


def dtype(name):
    return {"as_scalar_type": SCALAR_TYPES[name]}


def record(tensor_type, strides=None, offset=0, requires_grad=False, device="cpu"):
    *sizes, element = tensor_type.split("x")
    known = [1 if size == "?" else int(size) for size in sizes]
    strides = strides or [math.prod(known[dim + 1 :]) for dim in range(len(known))]
    return {
        "dtype": SCALAR_TYPES[element],
        "sizes": [{"as_expr": {"expr_str": "u0"}} if size == "?" else {"as_int": int(size)} for size in sizes],
        "strides": [{"as_int": stride} for stride in strides],
        "storage_offset": {"as_int": offset},
        "requires_grad": requires_grad,
        "device": {"type": device},
        "layout": 7,
    }


def encode(value):
    match value:
        case dict():
            return value
        case None:
            return {"as_none": True}
        case Graph():
            return {"as_graph": {"name": "body", "graph": value.body()}}
        case Tensor():
            return {"as_tensor": {"name": value}}
        case list() if any(isinstance(item, Tensor) for item in value):
            return {"as_optional_tensors": [encode(item) for item in value]}
        case list():
            return {"as_ints": value}
        case float() if not math.isfinite(value):
            return {"as_float": json.dumps(value)}
    return {{bool: "as_bool", int: "as_int", float: "as_float", str: "as_string"}[type(value)]: value}


class Graph:
    def __init__(self):
        self.records, self.nodes, self.inputs, self.outputs, self.specs, self.tensors = {}, [], [], [], [], {}
        self.metadata = {}

    def placeholder(self, tensor_type, **layout):
        tensor = self._define(tensor_type, **layout)
        self.inputs.append(tensor)
        return tensor

    def input(self, tensor_type):
        tensor = self.placeholder(tensor_type)
        self.specs.append({"user_input": {"arg": encode(tensor)}})
        return tensor

    def parameter(self, name, tensor_type, trainable=True, tied_to=None):
        tensor = self.placeholder(tensor_type, requires_grad=trainable)
        self.specs.append({"parameter": {"arg": {"name": tensor}, "parameter_name": name}})
        self.tensors[name] = {"name": tied_to or name, "trainable": trainable}
        return tensor

    def buffer(self, name, tensor_type):
        tensor = self.placeholder(tensor_type)
        self.specs.append({"buffer": {"arg": {"name": tensor}, "buffer_name": name}})
        self.tensors[name] = {"name": name, "trainable": False}
        return tensor

    def at(self, module, *frames):
        """Sets the module path and the (file, line) frames of the nodes that follow."""
        self.metadata = {
            "nn_module_stack": f"L__self__,,Loss;L__self__{module},{module},Layer",
            "stack_trace": "\n".join(f'  File "{file}", line {line}, in forward\n    code' for file, line in frames),
        }

    def node(self, target, outputs, arguments):
        self.nodes.append(
            {
                "target": f"torch.ops.{target}",
                "inputs": [{"name": name, "arg": encode(value)} for name, value in arguments],
                "outputs": [encode(output) for output in outputs],
                "metadata": self.metadata,
            }
        )

    def op(self, name, result_type, self_=None, /, result_strides=None, **arguments):
        """`result_type` may be a list. The third argument is `self`."""
        types = result_type if isinstance(result_type, list) else [result_type]
        results = [self._define(tensor_type, strides=result_strides) for tensor_type in types]
        arguments = arguments if self_ is None else {"self": self_, **arguments}
        self.node(f"aten.{name}" + ("" if "." in name else ".default"), results, arguments.items())
        return results if isinstance(result_type, list) else results[0]

    def region(self, name, mode, body, operands, result_type):
        result = self._define(result_type)
        self.node(f"higher_order.{name}", [result], [("", value) for value in (*mode, body, *operands)])
        return result

    def body(self):
        return {
            "inputs": [encode(tensor) for tensor in self.inputs],
            "outputs": [encode(output) for output in self.outputs],
            "nodes": self.nodes,
            "tensor_values": self.records,
        }

    def program(self):
        signature = {"input_specs": self.specs, "output_specs": [{"user_output": {}} for _ in self.outputs]}
        return {"schema_version": {"major": 8}, "graph_module": {"graph": self.body(), "signature": signature}}

    def archive(self, result=None, evaluation=None, **manifest):
        """The archive's files. The loss is the sum of `result`, unless the graph has outputs."""
        graphs = {"train": self, **({"eval": evaluation} if evaluation else {})}
        if not self.outputs:
            self.metadata = {}
            result = result or self.op("ones", "2xf32", size=[2])
            self.outputs = [self.op("sum", "f32", result)]
        paths = {"train": "models/model.json", "eval": "extra/quipc_eval.json"}
        defaults = {
            "version": 1,
            "precision": "fp32",
            "micro_batches": 1,
            "module_prefix": "model.",
            "inputs": [f"input{i}" for i in range(sum("user_input" in spec for spec in self.specs))],
            "graphs": {kind: {"path": paths[kind], "tensors": graph.tensors} for kind, graph in graphs.items()},
        }
        files = {paths[kind]: graph.program() for kind, graph in graphs.items()}
        return {**files, "extra/quipc.json": defaults | manifest}

    def _define(self, tensor_type, **layout):
        tensor = Tensor(f"t{len(self.records)}")
        self.records[tensor] = record(tensor_type, **layout)
        return tensor


def write(name, files):
    path = Path(sys.argv[1]) / f"{name}.pt2"
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for file, content in files.items():
            archive.writestr(f"root/{file}", content if isinstance(content, str) else json.dumps(content))
    return path


def case(build):
    """Writes the files that `build` makes from a new graph."""
    write(build.__name__, build(Graph()))
