"""Tells stalls and changes of workload from what noise and the caps do to a job's steps."""

import math
import statistics
from collections import deque
from enum import Enum

from raypower.measure.block_comparison import BlockStep
from raypower.measure.step_noise import LEAST_ODD, odd_beyond

# The usual step is the median of this many, and the noise is judged from this many differences.
_LEVEL_STEPS = 15
_NOISE_STEPS = 41
# Until this many differences have been seen, only a step that is this far off is odd.
_FEWEST_STEPS = 6
_PLAINLY_ODD = 0.4
# This many odd steps in a row are a new workload, as they are for the policies.
_NEW_WORKLOAD_STEPS = 4
# The draw is followed in batches of steps that outlast a reading's lag.
_BATCH_S = 6.0
# A draw that moves by less than this share may only be following the temperature.
_LEAST_ODD_DRAW = 0.02


class Finding(Enum):
    """An `ODD` step is a stall, unless enough of them follow to make a `NEW_WORKLOAD`."""

    USUAL = "usual"
    ODD = "odd"
    NEW_WORKLOAD = "new-workload"


class StepChanges:
    """`level` is the usual ln(step time)."""

    def __init__(self, least_odd: float = LEAST_ODD) -> None:
        self.level = 0.0
        self._least_odd = least_odd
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
            return _PLAINLY_ODD
        return odd_beyond(self._differences, self._least_odd)

    def see(self, step_s: float, move: float) -> Finding:
        """`move` is the most that any ln(cap) has changed since the last step."""
        time = math.log(step_s)
        self._moved += move
        is_odd = bool(self._usual) and self.is_odd(step_s)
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

    def is_odd(self, step_s: float) -> bool:
        return abs(math.log(step_s) - self.level) > self.tolerance + self._caps_part()

    def _caps_part(self) -> float:
        """The most that moves since the level was set can explain: speed follows a cap at most."""
        middle = (len(self._usual) - 1) // 2
        _, moved_halfway = self._usual[middle]
        # One slow step after a move can leave the median with the steps from before that move.
        _, moved_at_median = sorted(self._usual)[middle]
        return self._moved - min(moved_halfway, moved_at_median)


class DrawChanges:
    """Notices a workload that draws another power at the same pace, as one bound by memory may."""

    def __init__(self) -> None:
        # It takes each batch's mean draw in place of a step's time.
        self._changes = StepChanges(_LEAST_ODD_DRAW)
        self._batch: list[BlockStep] = []
        self._batch_s = 0.0
        self._was_usable = False
        self._last_cut_w: float | None = None

    def see(self, step: BlockStep) -> bool:
        """Returns whether the draw has changed for good, by more than the caps explain."""
        self._batch.append(step)
        self._batch_s += step.step_s
        if self._batch_s < _BATCH_S:
            return False
        batch = self._batch
        self._batch = []
        self._batch_s = 0.0
        # The readings of one batch may still show the batch before it.
        follows_usable = self._was_usable
        self._was_usable = all(
            one.cut_w and one.power_w > 0 and not one.spoils_readings for one in batch
        )
        if not (self._was_usable and follows_usable):
            return False
        power_w = statistics.fmean(one.power_w for one in batch)
        cut_w = statistics.fmean(one.cut_w for one in batch)
        move = abs(cut_w - (self._last_cut_w or cut_w)) / power_w
        self._last_cut_w = cut_w
        return self._changes.see(power_w, move) is Finding.NEW_WORKLOAD
