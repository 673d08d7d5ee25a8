"""Measures one contender on one workload, in the process of its job."""

import dataclasses
import sys
from pathlib import Path

import torch

from catalog import Case, CommandVariant, TrainerVariant
from job import Turn
from measure.orders import QUIPC, STORE, Orders
from table import Row
from workloads.stored import Chats, Stored
from workloads.trl_runs import TrlRun

__all__ = ["Orders", "measure"]


def _measure(case: Case, orders: Orders, turn: Turn) -> Row:
    """Imports only what the contender needs, since the peers' environment has no quipc."""
    description = case.description
    if isinstance(description, Stored) and orders.contender == STORE:
        with torch.device(orders.device):
            description.store()
        return {}
    ours: CommandVariant | TrainerVariant = CommandVariant()
    if isinstance(description, TrlRun):
        ours = TrainerVariant(attaches=True)
    peer = ours if orders.contender == QUIPC else case.entry.peers[orders.contender]
    if isinstance(peer, TrainerVariant):
        from measure.trl_run import measure_trl_run

        assert isinstance(description, TrlRun)
        return measure_trl_run(case, description, peer, orders, turn)
    if not isinstance(peer, CommandVariant):
        from measure.peer import measure_peer

        return measure_peer(peer, case.peers_description, orders, turn)
    if isinstance(description, Chats):
        from measure.command import measure_command

        return measure_command(case, description, peer, orders, turn)
    from measure.trainer import measure_trainer

    return measure_trainer(case, orders, turn)


def measure(orders: Orders, turn: Turn) -> Row:
    if orders.device == "cpu" or orders.contender == QUIPC:
        sys.modules["fla"] = None  # type: ignore[assignment]  # transformers then runs its own PyTorch code
    case = Case.parse(orders.case, tiny=orders.tiny)
    if isinstance(case.description, Stored):
        case = dataclasses.replace(case, description=dataclasses.replace(case.description, shelf=Path(orders.shelf)))
    row = _measure(case, orders, turn)
    return {"device": torch.cuda.get_device_name() if orders.device == "cuda" else "CPU", **row}
