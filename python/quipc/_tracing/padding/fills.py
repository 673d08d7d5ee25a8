"""Chooses what each tensor of a batch is padded with."""

from collections.abc import Iterator

from torch.export import ExportedProgram
from torch.fx import Node

from quipc._tracing.batch import BatchLayout

_IGNORED_LABEL = -100
# ATen's operations that pass their first operand's elements on unchanged.
_REARRANGEMENTS = {
    *("alias", "clone", "contiguous", "detach", "to", "_to_copy", "pad", "constant_pad_nd", "roll"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "t", "transpose", "permute"),
    *("slice", "narrow", "select"),
}
_LOSSES_WITH_TARGETS = {"cross_entropy_loss", "nll_loss_nd", "nll_loss"}
_IGNORE_INDEX_POSITION = 4


def _operation(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each user of the node's elements, with the operand that holds them."""
    for user in node.users:
        if _operation(user) in _REARRANGEMENTS and user.args[0] is node:
            yield from _uses(user)
        else:
            yield user, node


def _find_fill(placeholder: Node, name: str) -> int:
    dtype = placeholder.meta["val"].dtype
    uses = list(_uses(placeholder))
    if dtype.is_floating_point or not dtype.is_signed or any(_operation(user) == "embedding" for user, _ in uses):
        return 0
    for user, operand in uses:
        if _operation(user) in _LOSSES_WITH_TARGETS and user.args[1] is operand:
            ignored = next(iter(user.args[_IGNORE_INDEX_POSITION:]), user.kwargs.get("ignore_index", _IGNORED_LABEL))
            return ignored if isinstance(ignored, int) else _IGNORED_LABEL
    return _IGNORED_LABEL if "labels" in name else 0


def find_fills(program: ExportedProgram, layout: BatchLayout) -> list[int]:
    """For each input: the index that its loss ignores if it holds labels, and otherwise 0."""
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = zip(program.graph_signature.user_inputs, layout.names, strict=False)
    return [_find_fill(placeholders[str(placeholder)], name) for placeholder, name in inputs]
