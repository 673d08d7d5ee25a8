"""What `Trainer.verify` and `Trainer.profile` found."""

import dataclasses
from collections.abc import Iterable

# These kinds run beside the kernels. Their times include waits for other devices and ranks.
TRANSFERS = ("host_copy", "send", "receive", "all_reduce", "all_gather", "reduce_scatter", "agree")
_ROWS_SHOWN = 30
_COLUMNS = "{:>10} {:>6} {:>6} {:>16} {:>8} {:>6}  {:<44} {}"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The relative L2 error of the loss or of one gradient, and the most that is accepted."""

    name: str
    error: float
    tolerance: float
    rule: str

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN

    def __str__(self) -> str:
        return f"{self.name}: relative error {self.error:.3g}, tolerance {self.tolerance:.3g} ({self.rule})"


@dataclasses.dataclass(frozen=True)
class VerificationReport:
    """The comparison of a compiled step with eager PyTorch."""

    loss: Comparison
    gradients: dict[str, Comparison]
    dropout_disabled: bool

    def __str__(self) -> str:
        comparisons = [self.loss, *self.gradients.values()]
        failed = [comparison for comparison in comparisons if not comparison.passed]
        subject = f"the loss and {len(self.gradients)} gradients"
        if failed:
            text = f"{len(failed)} of {subject} differ from eager PyTorch. The first is {failed[0]}."
        else:
            closest = max(comparisons, key=lambda comparison: comparison.error / comparison.tolerance)
            text = f"{subject} match eager PyTorch. The closest to its limit is {closest}."
        return text + (" Dropout was off on both sides." if self.dropout_disabled else "")


@dataclasses.dataclass(frozen=True)
class KernelTime:
    """One command of a step, timed alone."""

    device: int
    kind: str
    name: str
    module: str
    milliseconds: float
    gigabytes_per_second: float
    teraflops: float
    # Of the device's measured speed of copying or of multiplying, whichever it is closer to.
    share_of_limit: float | None


def _total_time(kernels: Iterable[KernelTime]) -> float:
    return sum(kernel.milliseconds for kernel in kernels)


def _format_row(module: str, kernels: list[KernelTime], whole: float) -> str:
    time, first = _total_time(kernels), kernels[0]

    def mean(field: str) -> float:
        return float(sum((getattr(kernel, field) or 0) * kernel.milliseconds for kernel in kernels)) / time

    speed = f"{mean('teraflops'):,.2f} TFLOP/s" if first.teraflops else f"{mean('gigabytes_per_second'):,.1f} GB/s"
    limit = "" if first.share_of_limit is None else f"{mean('share_of_limit'):.0%}"
    return _COLUMNS.format(
        f"{time:.3f}",
        f"{time / whole:.1%}",
        len(kernels),
        speed,
        limit,
        first.device,
        f"{first.kind} {first.name}",
        module,
    )


@dataclasses.dataclass(frozen=True)
class Profile:
    """Each command of a step. Printing it gives the slowest, with like commands of all layers in one row."""

    kernels: tuple[KernelTime, ...]

    def __str__(self) -> str:
        computing = [kernel for kernel in self.kernels if kernel.kind not in TRANSFERS]
        groups: dict[tuple[int, str, str, str], list[KernelTime]] = {}
        for kernel in computing:
            module = ".".join("*" if part.isdigit() else part for part in kernel.module.split("."))
            groups.setdefault((kernel.device, kernel.kind, kernel.name, module), []).append(kernel)
        whole, rows = _total_time(computing), sorted(groups.items(), key=lambda item: -_total_time(item[1]))
        lines = [
            f"{len(computing)} kernels take {whole:.3f} ms one after another",
            _COLUMNS.format("ms", "share", "calls", "speed", "of limit", "device", "kernel", "module"),
            *(_format_row(module, kernels, whole) for (*_, module), kernels in rows[:_ROWS_SHOWN]),
        ]
        if others := [kernel for _, kernels in rows[_ROWS_SHOWN:] for kernel in kernels]:
            lines.append(f"{_total_time(others):>10.3f} in {len(others)} other kernels")
        if transfers := [kernel for kernel in self.kernels if kernel.kind in TRANSFERS]:
            lines.append(f"besides, {len(transfers)} transfers take {_total_time(transfers):.3f} ms with their waits")
        return "\n".join(line.rstrip() for line in lines)
