# REQUIRES: packing-instances
# RUN: %python %s %instances
"""Packs hard instances from google/minimalloc. `lit -a` shows the heights."""

import csv
import sys
from pathlib import Path

from programs import Block, pack

paths = sorted(Path(sys.argv[1]).glob("*.csv"))
assert paths
for path in paths:
    with path.open() as file:
        rows = [{key: int(value) for key, value in row.items()} for row in csv.DictReader(file)]
    # One command for each span between two times at which something changes.
    times = sorted({row[end] for row in rows for end in ("lower", "upper")})
    _, peak, height = pack(
        [Block(times.index(row["lower"]), times.index(row["upper"]) - 1, row["size"]) for row in rows]
    )
    name, capacity = path.stem.split(".")
    print(f"{name}: {len(rows)} buffers, peak {peak}, height {height}, {height / int(capacity):.3f} of the capacity")
    assert height <= int(capacity)
