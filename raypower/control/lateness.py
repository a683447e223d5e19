"""Reads a sample as the adaptive policy needs it: how late each GPU was, and what hints say."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raypower.control.values import Floats, Sample

Flags = NDArray[np.bool_]

# A GPU is held by its host if it starts this much later than the others: in ratio, which no
# difference in clock explains, and as a share of the step.
_HELD_RATIO, _HELD_SHARE = 1.5, 0.005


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
    cap_w = _positive(sample.cap_w, len(marks_s))
    if marks_s.size == 0 or np.isnan(cap_w).any() or not 0 < sample.step_s < math.inf:
        return None
    if (marks_s < 0).any() or np.isinf(marks_s).any():
        return None
    held = np.zeros(len(marks_s), dtype=bool)
    if marks_s.shape[1] > 1:
        held, marks_s = _held(marks_s[:, 0], sample.step_s), marks_s[:, 1:]
    missing = np.isnan(marks_s)
    if missing.any():
        present = ~missing
        own_s = np.where(present, marks_s, 0.0)
        usual_s = present @ (own_s.sum(axis=0) / np.maximum(present.sum(axis=0), 1))
        own_s, total_s = own_s.sum(axis=1), math.nan
    else:
        own_s = marks_s.sum(axis=1)
        usual_s = np.full(len(own_s), total_s := own_s.mean())
    if not (usual_s > 0).all():
        return None
    lateness = own_s / usual_s - 1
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


def _held(start_s: Floats, step_s: float) -> Flags:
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
    return np.where((numbers > 0) & (numbers < np.inf), numbers, np.nan)
