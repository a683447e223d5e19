"""Keeps checkpoints, hiccups and a lagging loader from being taken for the GPUs' pace."""

from enum import Enum

# This many odd steps in a row are no longer odd.
_OUTLIER_STEPS = 4
# A host that holds its GPU back is waited out for longer, as watts would not cure it.
_HELD_STEPS = 150


class Kind(Enum):
    USUAL = "usual"
    ODD = "odd"
    NEW = "new"


class OutlierFilter:
    def __init__(self) -> None:
        self._held_is_usual: bool | None = None
        self._unlike_steps = self._outlier_steps = 0

    def sort(self, *, held: bool, outlier: bool) -> Kind:
        """`held`: some host started its GPU late. `outlier`: the step's time was unexpected."""
        if self._held_is_usual is None:
            self._held_is_usual = held
        if held != self._held_is_usual:
            self._unlike_steps += 1
            if self._unlike_steps < (_HELD_STEPS if held else _OUTLIER_STEPS):
                return Kind.ODD
            self._held_is_usual, self._unlike_steps, self._outlier_steps = held, 0, 0
            return Kind.NEW
        self._unlike_steps = 0
        self._outlier_steps = self._outlier_steps + 1 if outlier else 0
        if self._outlier_steps >= _OUTLIER_STEPS:
            self._outlier_steps = 0
            return Kind.NEW
        return Kind.ODD if outlier else Kind.USUAL
