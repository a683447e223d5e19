"""Lead: how long before the last GPU each GPU arrives at the marks."""

import math
from collections import deque

import numpy as np

from raypower.config import Aggregate
from raypower.control.values import Floats

_RECENT_STEPS = 30
_FEWEST_STEPS = 10


def leads_s(marks_s: Floats, aggregate: Aggregate) -> Floats | None:
    """Each GPU's lead in one step, or None if the marks cannot be trusted.

    Only marks that every GPU reached count: a gap would make its GPU look like the straggler.
    """
    if (marks_s < 0).any() or np.isinf(marks_s).any():
        return None
    shared_s = marks_s[:, ~np.isnan(marks_s).any(axis=0)]
    if shared_s.size == 0:
        return None
    ahead_s = shared_s.max(axis=0) - shared_s
    if aggregate == "last":
        return np.asarray(ahead_s[:, -1])
    return np.asarray(ahead_s.sum(axis=1) if aggregate == "sum" else ahead_s.max(axis=1))


class RecentSteps:
    """Medians over the latest steps, which a checkpoint or a hiccup does not move."""

    def __init__(self) -> None:
        self._steps_s: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._leads_s: deque[Floats] = deque(maxlen=_RECENT_STEPS)

    def add(self, step_s: float, lead_s: Floats) -> None:
        self._steps_s.append(step_s)
        self._leads_s.append(lead_s)

    def step_s(self) -> float | None:
        return float(np.median(self._steps_s)) if self._steps_s else None

    def lead_s(self) -> Floats | None:
        return np.median(self._leads_s, axis=0) if self._leads_s else None

    def straggler(self) -> int | None:
        """The index of the GPU with the least lead, if chance alone would not put it there."""
        if len(self._leads_s) < _FEWEST_STEPS:
            return None
        history_s = np.array(self._leads_s)
        history_s -= history_s.mean(axis=1, keepdims=True)
        steps, gpus = history_s.shape
        typical_s = np.median(history_s, axis=0)
        # For normal noise, a median's standard error is 1.86 median deviations over √n, and
        # the least of n equal GPUs lies about √(2 ln n) errors under their mean.
        error_s = 1.86 * np.median(np.abs(history_s - typical_s)) / math.sqrt(steps)
        chance_s = (math.sqrt(2 * math.log(gpus)) + 3) * error_s
        last = int(typical_s.argmin())
        return last if typical_s.mean() - typical_s[last] > chance_s else None
