"""Proof of a gain: blocks at the baseline's caps and at the tuned ones, in turn, in one run."""

import math
from typing import Any

import numpy as np

from raypower.arrays import Floats
from raypower.measure.phase import Phase
from raypower.measure.reading import Reading

PAIRS = 12
_FEWEST_PAIRS = 3
_FEWEST_STEPS = 5
# Checkpoints and the like fall on either side by chance, and are left out.
_STALL = 1.25
# Student's t at 97.5%, by degrees of freedom.
_T = (math.inf, 12.71, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201)
# The order within a pair alternates, so that a steady drift cancels.
_ORDER = (Phase.BASELINE, Phase.TUNED, Phase.TUNED, Phase.BASELINE)


class Proof:
    """The first half of each block is discarded, while temperatures and sensors settle.

    Each pair of blocks gives one difference, and the intervals come from how those scatter.
    So steps that depend on each other do not make them too narrow.
    """

    def __init__(self, block_s: float) -> None:
        self._half_s = block_s / 2
        # Block -1 gives the policy time to tune.
        self._block = -1
        self._settled_s = self._measured_s = 0.0
        self._steps: list[tuple[float, float]] = []
        # For each phase, its blocks' ln(step time) and ln(power).
        self._means: dict[Phase, list[tuple[float, float]]] = {phase: [] for phase in _ORDER}

    @property
    def wants_baseline(self) -> bool:
        return self._wanted == Phase.BASELINE

    @property
    def _wanted(self) -> Phase:
        return _ORDER[self._block % 4] if 0 <= self._block < 2 * PAIRS else Phase.TUNED

    def see(self, reading: Reading, phase: Phase) -> None:
        if self._block >= 2 * PAIRS:
            return
        if phase != self._wanted:
            self._settled_s = 0.0
        elif self._settled_s < self._half_s:
            self._settled_s += reading.step_s
        else:
            self._steps.append((reading.step_s, float(reading.power_w.sum())))
            self._measured_s += reading.step_s
            if self._measured_s >= self._half_s and len(self._steps) >= _FEWEST_STEPS:
                self._end_block()

    def result(self) -> dict[str, Any]:
        """Changes from baseline to tuned, each with its 95% interval, or None while unknown."""
        pairs = min(map(len, self._means.values()))
        result = {"pairs": pairs, "done": pairs == PAIRS}
        if pairs < _FEWEST_PAIRS:
            return result | dict.fromkeys(("speed", "power", "energy"))
        tuned, baseline = (np.array(self._means[p][:pairs]) for p in (Phase.TUNED, Phase.BASELINE))
        time, power = (tuned - baseline).T
        changes = {"speed": -time, "power": power, "energy": time + power}
        return result | {name: _interval(values) for name, values in changes.items()}

    def _end_block(self) -> None:
        if self._block >= 0:
            steps = np.array(self._steps)
            step_s, power_w = steps[steps[:, 0] <= _STALL * np.median(steps[:, 0])].T
            read = ~np.isnan(power_w)
            mean_w = np.average(power_w[read], weights=step_s[read]) if read.any() else math.nan
            self._means[self._wanted].append((math.log(step_s.mean()), math.log(mean_w)))
        self._block += 1
        self._settled_s = self._measured_s = 0.0
        self._steps = []


def student_t(degrees_of_freedom: int) -> float:
    """For a 95% interval. Past the table's end it errs on the wide side."""
    return _T[min(degrees_of_freedom, len(_T) - 1)]


def _interval(logs: Floats) -> dict[str, float] | None:
    logs = logs[~np.isnan(logs)]
    if len(logs) < _FEWEST_PAIRS:
        return None
    mean = float(logs.mean())
    margin = student_t(len(logs) - 1) * float(logs.std(ddof=1)) / math.sqrt(len(logs))
    return {
        "change": math.expm1(mean),
        "low": math.expm1(mean - margin),
        "high": math.expm1(mean + margin),
    }
