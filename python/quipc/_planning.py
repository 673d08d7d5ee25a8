"""Plans the step of a model that has no weights."""

from typing import Any, NoReturn

import torch

from quipc._archive import serialize_graph, temporary_archive
from quipc._budget import measure_room
from quipc._errors import Error, warn
from quipc._native_tools import run_compiler
from quipc._optimizer import OptimizerLink
from quipc._options import is_present
from quipc._plan import parse_plan
from quipc._python_state import training_modes
from quipc._trace import Objective, trace
from quipc._trainer import Trainer


class PlanOnlyTrainer(Trainer):
    """Has a plan, and refuses all that needs values."""

    def __init__(
        self, objective: Objective, optimizer: OptimizerLink, device: torch.device, flags: list[str], budget: int | None
    ) -> None:
        self._meta_tensor = objective.tensors.first_on_meta
        traced = trace(objective, training_modes(objective.tensors.model))
        if budget is None and is_present(device):
            budget = measure_room(objective.tensors, traced.read_tensors(), device).after_moving
        with temporary_archive(objective, {"train": serialize_graph(traced)}, optimizer.description) as archive:
            plan, warnings = run_compiler(archive, [*flags, "--emit=plan"], budget)
        for message in dict.fromkeys(warnings):
            warn(message)
        self._plan = parse_plan(plan.decode())

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Error(
            f"this trainer has only a plan, because {self._meta_tensor} was on the meta device and had no values. "
            "Load the model's weights, and compile again"
        )

    step = gradients = evaluate = verify = refresh = _refuse
