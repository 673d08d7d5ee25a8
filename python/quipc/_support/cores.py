"""The processor cores that a process can count on."""

import os


def cores_of_rank() -> int:
    """The ranks that torchrun starts on a machine share them."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return len(os.sched_getaffinity(0)) // max(int(ranks) if ranks.isdecimal() else 1, 1)
