"""Makes the graph for any sizes from one that was traced with symbols, by putting the numbers into its JSON."""

import dataclasses
import json
import re
import secrets
from typing import Any

from quipc._errors import CompileError
from quipc._support import private
from quipc._tracing.archive import Graph
from quipc._tracing.batch import Extent
from quipc._tracing.symbols import Formula, Values, evaluate, may_round_differently

# In version 8 of export's schema: each kind of symbolic argument, with its plain kind and its graph's table of values.
_KINDS = {f"as_sym_{kind}": (f"as_{kind}", f"sym_{kind}_values") for kind in ("int", "float", "bool")}

Json = dict[str, Any]


def _plain(argument: Json, graph: Json) -> Json:
    ((tag, value),) = argument.items()
    if tag == "as_graph":
        _remove_symbols(value["graph"])
    if tag.removesuffix("s") not in _KINDS:
        return argument
    kind, table = _KINDS[tag.removesuffix("s")]

    def number(item: Json) -> Any:
        (found,) = (graph[table][item["as_name"]] if "as_name" in item else item).values()
        return found

    return {f"{kind}s": list(map(number, value))} if tag.endswith("s") else {kind: number(value)}


def _computes_sizes(node: Json) -> bool:
    if node["target"].startswith("torch.ops.higher_order."):
        return False
    tags = [tag for output in node["outputs"] for tag in output]
    return node["target"].startswith(private.SIZE_ASSERTIONS) or (bool(tags) and all(tag in _KINDS for tag in tags))


def _remove_symbols(graph: Json) -> None:
    """Each use of a size gets its value, which leaves the calls that compute sizes unused."""
    graph["nodes"] = [node for node in graph["nodes"] if not _computes_sizes(node)]
    for node in graph["nodes"]:
        for named in node["inputs"]:
            named["arg"] = _plain(named["arg"], graph)
        node["outputs"] = [_plain(output, graph) for output in node["outputs"]]
    for key in ("inputs", "outputs"):
        graph[key] = [_plain(argument, graph) for argument in graph[key]]
    graph.update({table: {} for _, table in _KINDS.values()})


class Template:
    def __init__(self, graph: Graph) -> None:
        """Raises CompileError if the graph's formulas might not give what Python does."""
        # It stands for a formula, and no text of the user's can hold it.
        mark, indices = secrets.token_hex(16), dict[str, int]()

        def mark_formula(fields: Json) -> Json:
            if "as_expr" not in fields:
                return fields
            return {"as_int": f"{mark}{indices.setdefault(fields['as_expr']['expr_str'], len(indices))}"}

        program = json.loads(graph.text, object_hook=mark_formula)
        _remove_symbols(program["graph_module"]["graph"])
        program["range_constraints"] = {}
        # Text and the indices of formulas take turns.
        self._pieces = re.split(rb'"%s(\d+)"' % mark.encode(), json.dumps(program, separators=(",", ":")).encode())
        texts = list(indices)
        self._formulas: dict[bytes, Formula] = {
            index: private.parse_formula(texts[int(index)]) for index in set(self._pieces[1::2])
        }
        self._graph = dataclasses.replace(graph, text=b"")
        if any(formula.is_integer and may_round_differently(formula) for formula in self._formulas.values()):
            raise CompileError("the loss rounds a float that it computes from a size")

    @property
    def extent(self) -> Extent:
        """What it was traced for."""
        return self._graph.extent

    def instantiate(self, values: Values, extent: Extent) -> Graph:
        numbers = {index: json.dumps(evaluate(formula, values)).encode() for index, formula in self._formulas.items()}
        pieces = list(self._pieces)
        pieces[1::2] = map(numbers.__getitem__, pieces[1::2])
        return dataclasses.replace(self._graph, text=b"".join(pieces), extent=extent)
