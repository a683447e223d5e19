"""Joins the ranks' steps, which arrive at different times, into samples."""

import itertools

import numpy as np

from raypower.arrays import Floats
from raypower.protocol.messages import Step

_MOST_STEPS = 2048
_MOST_PARTS = 500_000


class StepTable:
    """Holds steps until every rank has sent its part. A silent rank cannot make it grow."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._capacity = min(_MOST_STEPS, max(32, _MOST_PARTS // ranks))
        self._open: dict[int, dict[int, Step]] = {}
        self._completed = -1

    def add(self, rank: int, step: Step) -> list[Step] | None:
        """Returns the step's parts by rank, if this was the last one missing."""
        if step.number <= self._completed:
            return None
        parts = self._open.setdefault(step.number, {})
        parts[rank] = step
        if len(parts) < self._ranks:
            if len(self._open) > self._capacity:
                del self._open[next(iter(self._open))]
            return None
        self._completed = step.number
        del self._open[step.number]
        while self._open and (oldest := next(iter(self._open))) < step.number:
            del self._open[oldest]
        return [parts[rank] for rank in range(self._ranks)]


def marks_of(parts: list[Step]) -> Floats:
    """`[rank, mark]`. With different numbers of marks the ranks ran different work: no marks."""
    if len({len(part.marks_s) for part in parts}) > 1:
        return np.empty((len(parts), 0))
    marks_s = itertools.chain.from_iterable(part.marks_s for part in parts)
    return np.fromiter(marks_s, float).reshape(len(parts), len(parts[0].marks_s))
