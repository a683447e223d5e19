"""Tells stalls and changes of workload from what noise and the caps do to a step's time."""

import math
import statistics
from collections import deque
from enum import Enum

# The usual step is the median of this many, and the noise is judged from this many differences.
_LEVEL_STEPS = 15
_NOISE_STEPS = 41
# No step is called odd until this many differences have been seen.
_FEWEST_STEPS = 6
# A step is odd if it is this many standard deviations, and this share, from the usual.
_ODD_Z = 4.5
_LEAST_ODD = 0.01
# The median difference between two normal values, in standard deviations of one.
_MEDIAN_DIFFERENCE = 0.954
# This many odd steps in a row are a new workload, as they are for the policies.
_NEW_WORKLOAD_STEPS = 4


class Finding(Enum):
    """A `USUAL` step makes stalls of the odd ones before it. `NEW_WORKLOAD` makes them usual."""

    USUAL = "usual"
    ODD = "odd"
    NEW_WORKLOAD = "new-workload"


class StepChanges:
    """`level` is the usual ln(step time)."""

    def __init__(self) -> None:
        self.level = 0.0
        # Each has a step's ln(time), and the sum of all moves of the caps until that step.
        self._usual: deque[tuple[float, float]] = deque(maxlen=_LEVEL_STEPS)
        self._odd: list[tuple[float, float]] = []
        self._differences: deque[float] = deque(maxlen=_NOISE_STEPS)
        self._last_time: float | None = None
        self._moved = 0.0

    @property
    def tolerance(self) -> float:
        """How far ln(step time) may be from the level by chance."""
        if len(self._differences) < _FEWEST_STEPS:
            return math.inf
        deviation = statistics.median(self._differences) / _MEDIAN_DIFFERENCE
        return max(_LEAST_ODD, _ODD_Z * deviation)

    def see(self, step_s: float, move: float) -> Finding:
        """`move` is the most that any ln(cap) has changed since the last step."""
        time = math.log(step_s)
        self._moved += move
        is_odd = bool(self._usual) and abs(time - self.level) > self.tolerance + self._caps_part()
        if self._last_time is not None:
            self._differences.append(abs(time - self._last_time))
        self._last_time = time
        finding = Finding.USUAL
        if is_odd:
            self._odd.append((time, self._moved))
            if len(self._odd) < _NEW_WORKLOAD_STEPS:
                return Finding.ODD
            finding = Finding.NEW_WORKLOAD
            self._usual.clear()
            self._usual.extend(self._odd)
        else:
            self._usual.append((time, self._moved))
        self._odd.clear()
        self.level = statistics.median(time for time, _ in self._usual)
        return finding

    def _caps_part(self) -> float:
        """The most that moves since the level was set can explain: speed follows a cap at most."""
        _, moved_then = self._usual[(len(self._usual) - 1) // 2]
        return self._moved - moved_then
