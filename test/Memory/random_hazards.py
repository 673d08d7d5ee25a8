# RUN: %python %s
"""Compares the passes that add and verify edges with the definition: all pairs of commands."""

import itertools
import random
import re

from programs import Command, optimize, program

SEPARATOR = "\n// -----\n"


def generate(generator):
    ranges = [(generator.randrange(2), generator.randrange(24), generator.randint(1, 6)) for _ in range(12)]
    commands = [
        Command(generator.choices(range(12), k=generator.randint(0, 3)), generator.choices(range(12), k=1))
        for _ in range(25)
    ]
    return ranges, commands


def text_of(ranges, commands):
    return program([f"{size} in {segment} at {offset}" for segment, offset, size in ranges], commands)


def is_race_free(ranges, commands):
    def bytes_of(buffers):
        return {(ranges[b][0], ranges[b][1] + i) for b in buffers for i in range(ranges[b][2])}

    ancestors = []
    for command in commands:
        ancestors.append(set(command.after).union(*(ancestors[earlier] for earlier in command.after)))
    touched = [(bytes_of(command.reads + command.writes), bytes_of(command.writes)) for command in commands]
    return all(
        early in ancestors[late] or not (touched[early][0] & touched[late][1] or touched[early][1] & touched[late][0])
        for early, late in itertools.combinations(range(len(commands)), 2)
    )


def with_edges(commands, output):
    launches = re.findall(r"(%\w+) = qexec.launch .*?(?:after\((.*)\))?$", output, re.MULTILINE)
    numbers = {token: number for number, (token, _) in enumerate(launches)}
    return [
        command._replace(after=[numbers[token] for token in re.findall(r"%\w+", after)])
        for command, (_, after) in zip(commands, launches, strict=True)
    ]


def edited(commands, number, after):
    return [*commands[:number], commands[number]._replace(after=after), *commands[number + 1 :]]


generator = random.Random(0)
cases = [generate(generator) for _ in range(12)]
ordered = optimize(SEPARATOR.join(text_of(*case) for case in cases), "--split-input-file", "--qexec-order-hazards")
assert ordered.returncode == 0, ordered.stderr

graphs = []
for (ranges, unordered), output in zip(cases, ordered.stdout.split(SEPARATOR), strict=True):
    commands = with_edges(unordered, output)
    assert is_race_free(ranges, commands)
    graphs.append((ranges, commands))
    for number, command in enumerate(commands):
        for edge in command.after:
            others = [other for other in command.after if other != edge]
            assert not is_race_free(ranges, edited(commands, number, others)), "an edge is not needed"
            # Another edge in its place may or may not imply it.
            graphs.append((ranges, edited(commands, number, [*others, generator.randrange(number)])))

texts = [text_of(*graph).replace("@step", f"@graph{number}") for number, graph in enumerate(graphs)]
verified = optimize(SEPARATOR.join(texts), "--split-input-file", "--qexec-verify-races")
accepted = {int(number) for number in re.findall(r"@graph(\d+)", verified.stdout)}
assert accepted == {number for number, graph in enumerate(graphs) if is_race_free(*graph)}
assert len(cases) < len(accepted) < len(graphs)
assert verified.stderr.count("races with an earlier command") == len(graphs) - len(accepted)
