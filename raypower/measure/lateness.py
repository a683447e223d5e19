"""Reads a sample as the adaptive policy needs it: how late each GPU was, and what hints say."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from raypower.arrays import Flags, Floats
from raypower.measure.sample import Sample

# A GPU is held by its host if it starts this much later than the others: in ratio, which no
# difference in clock explains, and as a share of the step.
_HELD_RATIO, _HELD_SHARE = 1.5, 0.005
# No time in seconds or reading of a sensor comes near this. Sums of larger ones could overflow.
_ABSURD = 1e9


@dataclass(frozen=True, eq=False)
class Reading:
    """One usable step. Hints are NaN where they are missing.

    `lateness` is each GPU's mean arrival less everyone's, over the time that had passed. Where no
    GPU waits before the last mark, a GPU that is 1% slow has 0.01. `held` marks those that their
    host started late, whose lateness says nothing about their speed.
    """

    step: int
    step_s: float
    cap_w: Floats
    lateness: Floats
    held: Flags
    arrival_s: Floats
    power_w: Floats
    clock_mhz: Floats
    temp_c: Floats
    sample: Sample

    def throttled_by(self, *reasons: str) -> tuple[Flags, Flags]:
        """Whether each GPU's reasons are known, and whether one of these is among them."""
        throttle = self.sample.throttle
        if throttle is None:
            throttle = [None] * len(self.cap_w)
        known = np.array([given is not None for given in throttle])
        wanted = set(reasons)
        return known, np.array([not wanted.isdisjoint(given or ()) for given in throttle])


def read(sample: Sample, marks_s: Floats) -> Reading | None:
    """None if any GPU's marks or cap are missing or impossible."""
    if marks_s.size == 0 or ((marks_s < 0) | (marks_s >= _ABSURD)).any():
        return None
    late = lateness_of(marks_s)
    if late is None:
        return None
    return _reading(sample, *late, held=held_by_host(marks_s, sample.step_s))


def read_unmarked(sample: Sample) -> Reading | None:
    """Only the step's time and the sensors, as if all GPUs had arrived together."""
    lateness = np.zeros(np.shape(sample.cap_w))
    return _reading(sample, lateness, sample.step_s, held=lateness.astype(bool))


def _reading(sample: Sample, lateness: Floats, total_s: float, held: Flags) -> Reading | None:
    cap_w = _positive(sample.cap_w, len(lateness))
    if np.isnan(cap_w).any() or not 0 < sample.step_s < _ABSURD:
        return None
    return Reading(
        step=sample.step,
        step_s=sample.step_s,
        cap_w=cap_w,
        lateness=lateness,
        held=held,
        arrival_s=(1 + lateness) * total_s,
        power_w=_positive(sample.power_w, len(cap_w)),
        clock_mhz=_positive(sample.clock_mhz, len(cap_w)),
        temp_c=_positive(sample.temp_c, len(cap_w)),
        sample=sample,
    )


def lateness_of(marks_s: Floats) -> tuple[Floats, float] | None:
    """Each GPU's lateness, and the usual sum of the marks, which is NaN if any is missing."""
    if marks_s.shape[1] > 1:
        marks_s = marks_s[:, 1:]
    own_s = marks_s.sum(axis=1)
    total_s = float(own_s.mean())
    usual_s = np.full(len(own_s), total_s)
    if math.isnan(total_s):
        present = ~np.isnan(marks_s)
        known_s = np.where(present, marks_s, 0.0)
        usual_s = present @ (known_s.sum(axis=0) / np.maximum(present.sum(axis=0), 1))
        own_s = known_s.sum(axis=1)
    return (own_s / usual_s - 1, total_s) if (usual_s > 0).all() else None


def held_by_host(marks_s: Floats, step_s: float) -> Flags:
    start_s = marks_s[:, 0] if marks_s.shape[1] > 1 else np.full(len(marks_s), np.nan)
    known_s = start_s[~np.isnan(start_s)]
    if not len(known_s):
        return np.zeros(len(start_s), dtype=bool)
    # The lower median, so that one of two GPUs can stand out.
    middle = (len(known_s) - 1) // 2
    usual_s = np.partition(known_s, middle)[middle]
    return np.asarray(start_s > _HELD_RATIO * usual_s + _HELD_SHARE * step_s)


def _positive(values: ArrayLike | None, count: int) -> Floats:
    if values is None:
        return np.full(count, np.nan)
    numbers = np.asarray(values, dtype=float)
    return np.where((numbers > 0) & (numbers < _ABSURD), numbers, np.nan)
