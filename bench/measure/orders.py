"""What a job is asked to do."""

import dataclasses

# Contenders beside the peers. The second writes a stored model, and measures nothing.
QUIPC, STORE = "quipc", "store"
LEARNING_RATE = 1e-5


@dataclasses.dataclass(frozen=True)
class Orders:
    case: str
    contender: str
    device: str
    tiny: bool
    # The folder of stored models.
    shelf: str
    verify: bool = False
    profile: bool = False
    autotune: bool = False
