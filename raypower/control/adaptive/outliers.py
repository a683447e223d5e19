"""Keeps checkpoints, hiccups and a lagging loader from being taken for the GPUs' pace."""

from enum import Enum

# This many outliers in a row are a new workload.
_OUTLIER_STEPS = 4
# A host that holds its GPU back is waited out for longer, as watts would not cure it.
_HELD_STEPS = 150


class StepKind(Enum):
    USUAL = "usual"
    OUTLIER = "outlier"
    NEW_WORKLOAD = "new-workload"


class OutlierFilter:
    def __init__(self) -> None:
        self._held_is_usual: bool | None = None
        self._unlike_steps = self._outlier_steps = 0

    def classify(self, *, held: bool, outlier: bool) -> StepKind:
        """`held`: some host started its GPU late. `outlier`: the step's time was unexpected."""
        if self._held_is_usual is None:
            self._held_is_usual = held
        if held != self._held_is_usual:
            self._unlike_steps += 1
            if self._unlike_steps < (_HELD_STEPS if held else _OUTLIER_STEPS):
                return StepKind.OUTLIER
            self._held_is_usual = held
            self._unlike_steps = 0
            self._outlier_steps = 0
            return StepKind.NEW_WORKLOAD
        self._unlike_steps = 0
        self._outlier_steps = self._outlier_steps + 1 if outlier else 0
        if self._outlier_steps >= _OUTLIER_STEPS:
            self._outlier_steps = 0
            return StepKind.NEW_WORKLOAD
        return StepKind.OUTLIER if outlier else StepKind.USUAL
