"""How late each GPU was in one step."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raypower.arrays import Flags, Floats
from raypower.measure import host_lag
from raypower.measure.layout import Layout
from raypower.measure.sample import Sample

# No difference in clock makes a GPU start this many times later than the others.
_HELD_RATIO = 1.5
# A lag under this share of one step may be jitter.
_HELD_SHARE = 0.005


class Lateness(NamedTuple):
    """`by_gpu` is each GPU's mean arrival less everyone's, over the time that had passed.

    Where no GPU waits before the last mark, a GPU that is 1% slow has 0.01.
    `total_s` is the usual sum of the marks, which is NaN if any is missing.
    """

    by_gpu: Floats
    total_s: float


class MeasuredStep:
    """A sample, with what its marks show. Each measure is computed once, for all who ask.

    A sample with `busy_s` comes with its job's `layout`, and its marks are not used.
    """

    def __init__(self, sample: Sample, layout: Layout | None = None) -> None:
        self.sample = sample
        self.layout = layout
        self.busy_s: Floats | None = None
        self.marks_s: Floats = np.empty((np.size(sample.cap_w), 0))
        if sample.busy_s is not None:
            self.busy_s = np.asarray(sample.busy_s, dtype=float)
        elif sample.marks_s is not None:
            self.marks_s = np.asarray(sample.marks_s, dtype=float)

    @cached_property
    def lateness(self) -> Lateness | None:
        """None if a GPU has no usable mark."""
        # The first mark shows the host's lag, and says little of the GPU's own speed.
        marks_s = self.marks_s[:, 1:] if self.marks_s.shape[1] > 1 else self.marks_s
        own_s = marks_s.sum(axis=1)
        total_s = float(own_s.mean())
        usual_s = np.full(len(own_s), total_s)
        if math.isnan(total_s):
            present = ~np.isnan(marks_s)
            known_s = np.where(present, marks_s, 0.0)
            usual_s = present @ (known_s.sum(axis=0) / np.maximum(present.sum(axis=0), 1))
            own_s = known_s.sum(axis=1)
        return Lateness(own_s / usual_s - 1, total_s) if (usual_s > 0).all() else None

    @cached_property
    def host_delayed(self) -> Flags:
        """The GPUs that their hosts started late."""
        if self.marks_s.shape[1] < 2:
            return np.zeros(len(self.marks_s), dtype=bool)
        return host_lag.is_held(self.marks_s[:, 0], _HELD_RATIO, _HELD_SHARE * self.sample.step_s)
