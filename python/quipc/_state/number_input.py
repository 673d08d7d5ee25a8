"""Makes the numbers that vary an input of serialized graphs. A trace has them as a constant, if it uses them."""

import json

from quipc._state.numbers import INPUT_SIZE

# As version 8 of export's schema describes an f64 vector.
_TYPE = {
    "dtype": 8,
    "sizes": [{"as_int": INPUT_SIZE}],
    "requires_grad": False,
    "device": {"type": "cpu", "index": None},
    "strides": [{"as_int": 1}],
    "storage_offset": {"as_int": 0},
    "layout": 7,
}


def with_number_input(text: bytes, placeholder: str | None) -> bytes:
    """It comes last. A graph without a `placeholder` for it gets one, as all of an archive's have the same inputs."""
    program = json.loads(text)
    graph, specs = program["graph_module"]["graph"], program["graph_module"]["signature"]["input_specs"]
    argument = {"as_tensor": {"name": placeholder or "quipc_unused_numbers"}}
    if placeholder:
        position = graph["inputs"].index(argument)
        del graph["inputs"][position], specs[position]
    graph["tensor_values"][argument["as_tensor"]["name"]] = _TYPE
    graph["inputs"].append(argument)
    specs.append({"user_input": {"arg": argument}})
    return json.dumps(program).encode()
