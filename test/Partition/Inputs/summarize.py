"""Prints the order of each device's work, and its memory. Usage: summarize.py FOLDER ARCHIVE FLAGS..."""

import json
import subprocess
import sys
from itertools import groupby

folder, name, *flags = sys.argv[1:]
plan = json.loads(subprocess.check_output(["quipc", "compile", f"{folder}/{name}.pt2", "--emit=plan", *flags]))
LETTERS = {"forward": "F", "backward": "B", "both": "X", "weights": "W"}
for number, device in enumerate(plan["devices"]):
    spans = [span for span in plan["timeline"] if span["device"] == number and span["kind"] in LETTERS]
    order = [label for label, _ in groupby(f"{LETTERS[span['kind']]}{span['micro_batch']}" for span in spans)]
    print(f"device {number} [{' '.join(device['modules'])}]:", *order)
    print("memory", device["arena_bytes"], device["link_bytes"])
print(f"idle {plan['bubble']:.0%}")
assert 0 < plan["bubble"] < 1
assert plan["predicted_ms"] == max(span["end_ms"] for span in plan["timeline"])
