"""Builds archives whose steps compute given tensors, each in a kernel of its own."""

from archive import SCALAR_TYPES


def type_of(g, tensor):
    record = g.records[tensor]
    element = next(name for name, number in SCALAR_TYPES.items() if number == record["dtype"])
    return "x".join([*(str(size["as_int"]) for size in record["sizes"]), element])


def keep(g, *tensors):
    """Writes each tensor to a buffer, so that the step has to compute it."""
    for tensor in tensors:
        g.op("copy_", type_of(g, tensor), g.buffer(f"kept_{tensor}", type_of(g, tensor)), src=tensor)


def apply(g, name, tensor, **arguments):
    """An op whose result has the type of `tensor`."""
    return g.op(name, type_of(g, tensor), tensor, **arguments)


def reduce(g, name, tensor, *dims):
    *sizes, element = type_of(g, tensor).split("x")
    result = "x".join([*("1" if dim in dims else size for dim, size in enumerate(sizes)), element])
    return g.op(name, result, tensor, dim=list(dims), keepdim=True)


def finish(g):
    """The archive, with the least that can be trained."""
    return g.archive(g.parameter("w", "f32"), optimizer={"kind": "sgd", "groups": [{"parameters": ["w"]}]})
