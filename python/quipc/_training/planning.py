"""Plans the step of a model that has no weights."""

from typing import Any, NoReturn

from quipc._binding.optimizer import OptimizerLink
from quipc._devices.cards import is_present, usable_bytes
from quipc._devices.ranks import Ranks
from quipc._errors import CompileError, Error
from quipc._plan import Plan, parse_plan
from quipc._tracing.modes import training_modes
from quipc._tracing.trace import Objective
from quipc._training.budget import Room
from quipc._training.compiler import Compiler, Settings, add_graphs, first_that_traces, read_tensors
from quipc._training.trainer import Trainer


class PlanOnlyTrainer(Trainer):
    """Has a plan, and refuses all that needs values. It does not talk to other ranks."""

    def __init__(self, objective: Objective, optimizer: OptimizerLink, settings: Settings, gpu: str | None) -> None:
        tensors, alone = objective.tensors, Ranks()
        self._meta_tensor = tensors.first_on_meta
        compiler = Compiler(objective, optimizer.description, settings, alone)
        layout, modes = objective.layout, training_modes(tensors.model)
        entries = first_that_traces(layout, lambda: add_graphs({}, objective, modes, layout.declared_variants()))
        if all(settings.budgets):
            compiler.set_budgets([0] * len(settings.devices))
        elif gpu and (room := usable_bytes(gpu)):
            compiler.set_budgets([room // settings.devices.count(device) for device in settings.devices])
        elif not gpu and all(map(is_present, settings.devices)):
            compiler.set_budgets(Room(tensors, read_tensors(entries), settings.devices, alone).default_budgets())
        elif any(settings.budgets):
            raise CompileError(
                "a GPU that is absent has no default budget: name its card with `gpu`, or give a budget for each device"
            )
        self._plan = parse_plan(compiler.compile(entries, "--emit=plan").decode())
        self._compiler, self._entries, self._ranks = compiler, entries, alone

    @property
    def plan(self) -> Plan:
        return self._plan

    def _draw_page(self) -> bytes:
        return self._compiler.compile(self._entries, "--emit=html")

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Error(
            f"this trainer has only a plan, because {self._meta_tensor} was on the meta device and had no values. "
            "Load the model's weights, and compile again"
        )

    step = gradients = evaluate = predict = verify = profile = refresh = _refuse
    save_checkpoint = load_checkpoint = _save_checkpoint = _load_checkpoint = _scales = _refuse
