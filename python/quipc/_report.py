"""What `Trainer.verify` found."""

import dataclasses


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
