"""Writes qexec programs, and checks what the passes make of them by brute force."""

import itertools
import re
import subprocess
from typing import NamedTuple

ALIGNMENT = 256
VIEW = "memref<1xi8>"


class Block(NamedTuple):
    """In use from command `first` to command `last`, inclusive."""

    first: int
    last: int
    size: int


class Command(NamedTuple):
    """Buffers and commands go by their numbers."""

    reads: list
    writes: list
    after: tuple = ()


def program(buffers, commands):
    """Each of `buffers` is the text after `qexec.buffer`."""
    lines = []
    for inputs, outputs in sorted({(len(command.reads), len(command.writes)) for command in commands}):
        arguments = ", ".join(f"%a{i}: {type_}" for i, type_ in enumerate(["index"] * 3 + [VIEW] * (inputs + outputs)))
        lines.append(f"qexec.kernel @k{inputs}_{outputs} rows 1 columns 1 chunk 1 {{ ^body({arguments}): }}")
    lines.append("func.func @step() {")
    for number, buffer in enumerate(buffers):
        lines += [f"%b{number} = qexec.buffer {buffer}", f"%v{number} = qexec.view %b{number} : {VIEW}"]

    def operands(keyword, numbers):
        return f"{keyword}({', '.join(f'%v{n}' for n in numbers)} : {', '.join([VIEW] * len(numbers))})" * bool(numbers)

    for number, (reads, writes, after) in enumerate(commands):
        tokens = f"after({', '.join(f'%t{n}' for n in after)})" * bool(after)
        kernel = f"@k{len(reads)}_{len(writes)}"
        lines.append(f"%t{number} = qexec.launch {kernel} {operands('ins', reads)} {operands('outs', writes)} {tokens}")
    return "\n".join([*lines, "return", "}"])


def optimize(text, *passes):
    return subprocess.run(["quipc-opt", *passes], input=text, text=True, capture_output=True, check=False)


def aligned(size):
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(blocks):
    """Packs the blocks, checks the result, and returns their offsets, the peak and the height."""
    # Each command writes one buffer outside the arena, since none may write nothing.
    commands = [Command([], [len(blocks)]) for _ in range(max(block.last for block in blocks) + 1)]
    for number, block in enumerate(blocks):
        commands[block.first].writes.append(number)
        commands[block.last].reads.append(number)
    text = program([*(block.size for block in blocks), "1 in 0 at 0"], commands)
    result = optimize(text, "--qexec-pack-buffers", "--qexec-order-hazards", "--qexec-verify-races")
    assert result.returncode == 0, result.stderr
    offsets = [int(offset) for offset in re.findall(r"qexec\.buffer \d+ in 4 at (\d+)", result.stdout)]
    peak, height = (
        int(re.search(rf"qexec\.{name}_bytes = (\d+)", result.stdout)[1]) for name in ("peak_live", "arena")
    )

    live, most = [], 0
    for block, offset in sorted(zip(blocks, offsets, strict=True)):
        assert offset % ALIGNMENT == 0, block
        assert offset + block.size <= height, block
        live = sorted([*(item for item in live if item[2] >= block.first), (offset, aligned(block.size), block.last)])
        assert all(low[0] + low[1] <= high[0] for low, high in itertools.pairwise(live)), f"{block} overlaps another"
        most = max(most, sum(item[1] for item in live))
    assert peak == most
    return offsets, peak, height
