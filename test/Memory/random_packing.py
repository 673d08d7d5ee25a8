# RUN: %python %s
import random

from programs import Block, pack


def scattered(generator):
    blocks = []
    for _ in range(generator.randint(1, 120)):
        first = generator.randrange(100)
        life = generator.choice([0, 1, 3, 20, 90])
        blocks.append(
            Block(first, first + generator.randint(0, life), generator.randint(1, 10 ** generator.randint(1, 7)))
        )
    return blocks


def training_step(generator, layers):
    """Equal layers that save values for the backward pass, with a large head between the passes."""
    sizes = [1 << 12, 1 << 17, 1 << 22, 1 << 24, 1 << 24, 1 << 26]
    length, end = 20, 40 * layers + 3
    layer = [(generator.choice(sizes), generator.random() < 0.3, generator.randint(1, 6)) for _ in range(length)]
    blocks = [Block(length * layers + i, length * layers + i + 1, 1 << 29) for i in range(3)]
    for time in range(length * layers):
        size, saved, life = layer[time % length]
        blocks.append(Block(time, end - time + life if saved else time + life, size))
        blocks.append(Block(end - time, end - time + life, size))
    return blocks


def tiling(generator, commands=24, height=64):
    """Blocks that fill a rectangle, so that only a packing without any hole reaches the peak."""
    blocks, floors = [], [0] * commands
    while (floor := min(floors)) < height:
        first = last = floors.index(floor)
        while last + 1 < commands and floors[last + 1] == floor and generator.random() < 0.85:
            last += 1
        size = min(generator.randint(2, 12), height - floor)
        floors[first : last + 1] = [floor + size] * (last + 1 - first)
        blocks.append(Block(first, last, size * 256))
    return blocks


for seed in range(4):
    offsets, peak, height = pack(tiling(random.Random(seed)))
    assert height == peak, seed

for seed in range(12):
    pack(scattered(random.Random(seed)))

for seed in range(4):
    blocks = training_step(random.Random(seed), layers=12)
    offsets, peak, height = pack(blocks)
    assert height <= 1.03 * peak, (seed, height / peak)

blocks = scattered(random.Random(100))
assert pack(blocks) == pack(blocks)
