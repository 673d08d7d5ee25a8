"""What a queued run reports."""

from collections.abc import Sequence
from typing import Any

from quipc._engine.library import Handle, call, check, ffi, lib


class StepResult(Handle):
    """What one step reports. Reading a value waits for that step; it then stays valid for good."""

    __slots__ = ("_causes", "_metric_names", "_slot", "_values", "tensors")
    _destroy = lib.quipc_result_destroy  # module globals may go first at exit

    def __init__(self, slot: Any, metric_names: Sequence[str], causes: Sequence[str]) -> None:
        """It owns the `quipc_result` that a run will leave in `slot`."""
        self._slot, self._metric_names, self._causes = slot, metric_names, causes
        self._values: Any = None
        # Copies of the tensors that `loss_fn` returned after its metrics, on the step's device.
        self.tensors: dict[str, Any] = {}

    def __del__(self) -> None:
        self._destroy(self._slot[0])

    def _wait(self) -> Any:
        if self._values is None:
            values = ffi.new("quipc_metrics *")
            call(lib.quipc_result_wait, (self._slot[0], values), self._causes)
            self._values = values
        return self._values

    @property
    def loss(self) -> float:
        """The loss before the update."""
        return float(self._wait().loss)

    @property
    def grad_norm(self) -> float:
        """The L2 norm of all gradients, before clipping."""
        return float(self._wait().grad_norm)

    @property
    def skipped(self) -> bool:
        """Whether the update was left out because the gradients were not finite."""
        return bool(self._wait().skipped)

    @property
    def metrics(self) -> dict[str, float]:
        """The scalars that `loss_fn` returned beside the loss."""
        self._wait()
        metrics, value = {}, ffi.new("double *")
        for name in self._metric_names:
            check(lib.quipc_result_metric(self._slot[0], name.encode(), value))
            metrics[name] = value[0]
        return metrics

    def keep_metrics(self, names: Sequence[str]) -> None:
        self._metric_names = names

    def __repr__(self) -> str:
        metrics = f", metrics={self.metrics}" if self._metric_names else ""
        return f"StepResult(loss={self.loss}, grad_norm={self.grad_norm}, skipped={self.skipped}{metrics})"
