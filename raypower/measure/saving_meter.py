"""Estimates what `gpu-red` saves, from the baseline blocks that its controller runs anyway."""

import functools
import math

import numpy as np

from raypower.arrays import Floats
from raypower.measure.block_comparison import BlockStep
from raypower.measure.phase import Phase
from raypower.measure.reading import Reading
from raypower.measure.saving import Saving
from raypower.measure.saving_totals import Totals
from raypower.measure.step_changes import DrawChanges, Finding, StepChanges
from raypower.measure.workload_saving import Workload

# Caps are written in whole watts, so one within this of another is the same.
_ROUNDING_W = 1.0
# A baseline that moves by this share of its sum is another one.
_SAME_BASELINE = 0.0025
# A job may come back to a workload, as after a loader's lag. This many are kept for that.
_WORKLOADS_KEPT = 8
# A reading covers 2 s, so it does not stand for a step that is longer than this.
LONG_STEP_S = 3.0
# The job's power is unknown unless this share of its GPUs give a reading.
_LEAST_READ = 0.5


class SavingMeter:
    """Splits a run where its steps or its baseline change, and compares only within each part.

    Its memory is bounded, and `saving` does no work unless a step has come since the last call.
    """

    def __init__(self) -> None:
        self._changes = StepChanges()
        self._draw_changes = DrawChanges()
        # The last is the current one.
        self._workloads: list[Workload] = []
        self._forgotten = Totals()
        # Odd steps wait here until it is known whether they are stalls.
        self._waiting: list[tuple[BlockStep, bool]] = []
        self._last_caps_w: Floats | None = None
        self._readings_w = 0.0
        self._readings = 0
        self._steps_s = 0.0
        self._read_s = 0.0
        self._read_j = 0.0
        self._saving: Saving | None = None

    def see_power(self, power_w: Floats) -> None:
        """Take each GPU's reading, between steps."""
        total_w = math.nan if self._last_caps_w is None else _total_w(power_w, self._last_caps_w)
        if not math.isnan(total_w):
            self._readings_w += total_w
            self._readings += 1

    def see(self, reading: Reading, phase: Phase, tuned_w: Floats, baseline_w: Floats) -> None:
        self._saving = None
        step = self._summarise(reading, phase, tuned_w, baseline_w)
        self._steps_s += step.step_s
        if not math.isnan(step.power_w):
            self._read_s += step.step_s
            self._read_j += step.power_w * step.step_s
        before_w = reading.cap_w if self._last_caps_w is None else self._last_caps_w
        self._last_caps_w = reading.cap_w
        move = float(np.abs(np.log(reading.cap_w / before_w)).max())
        finding = self._changes.see(step.step_s, move)
        self._waiting.append((step, phase is Phase.BASELINE))
        if finding is Finding.ODD:
            return
        workload = self._find_workload(finding is Finding.NEW_WORKLOAD, float(baseline_w.sum()))
        has_new_draw = False
        for waiting, is_asked in self._waiting:
            # Even a new workload may begin with a stall.
            is_odd = waiting is not step and self._changes.is_odd(waiting.step_s)
            excess_s = abs(waiting.step_s - math.exp(self._changes.level)) if is_odd else 0.0
            judged = waiting._replace(excess_s=excess_s)
            workload.see(judged, is_asked)
            has_new_draw |= self._draw_changes.see(judged)
        self._waiting.clear()
        if has_new_draw:
            workload.interrupt()
            self._make_current(Workload(workload.level, workload.baseline_w))

    def saving(self) -> Saving:
        if self._saving is None:
            totals = functools.reduce(Totals.plus, self._workloads, self._forgotten)
            mean_w = self._read_j / self._read_s if self._read_s else 0.0
            self._saving = totals.saving(mean_w * self._steps_s, self._steps_s)
        return self._saving

    def _summarise(
        self, reading: Reading, phase: Phase, tuned_w: Floats, baseline_w: Floats
    ) -> BlockStep:
        power_w = _total_w(reading.power_w, reading.cap_w)
        if reading.step_s > LONG_STEP_S and self._readings:
            power_w = self._readings_w / self._readings
        self._readings_w = 0.0
        self._readings = 0
        if phase is Phase.BASELINE:
            return BlockStep(float(reading.step_s), power_w, cut_w=0.0)
        cut_w = _distance_w(reading.cap_w, baseline_w)
        if _distance_w(tuned_w, baseline_w):
            return BlockStep(float(reading.step_s), power_w, cut_w)
        # Caps that have yet to follow a new budget are no cut of the policy's.
        is_behind = cut_w > _SAME_BASELINE * baseline_w.sum()
        return BlockStep(float(reading.step_s), power_w, cut_w=0.0, is_stray=bool(is_behind))

    def _find_workload(self, is_new: bool, baseline_w: float) -> Workload:
        level = self._changes.level

        def has_baseline(workload: Workload) -> bool:
            return abs(workload.baseline_w / baseline_w - 1) < _SAME_BASELINE

        if self._workloads:
            current = self._workloads[-1]
            if has_baseline(current) and not is_new:
                current.level = level
                return current
            current.interrupt()
            self._draw_changes = DrawChanges()
        # The job may be back at a workload that it had before, under the same baseline.
        near = self._changes.tolerance / 2
        known = [w for w in self._workloads if has_baseline(w) and abs(w.level - level) < near]
        self._make_current(known[-1] if known else Workload(level, baseline_w))
        return self._workloads[-1]

    def _make_current(self, workload: Workload) -> None:
        # One with no cut holds nothing, and a budget's ramp makes many of those.
        others = [w for w in self._workloads if w is not workload and w.cut_j]
        self._workloads = [*others, workload]
        if len(self._workloads) > _WORKLOADS_KEPT:
            self._forgotten = self._forgotten.plus(self._workloads.pop(0))


def _distance_w(caps_w: Floats, others_w: Floats) -> float:
    apart_w = np.abs(caps_w - others_w)
    return float(apart_w[apart_w >= _ROUNDING_W].sum())


def _total_w(power_w: Floats, caps_w: Floats) -> float:
    """A GPU with no reading is taken to draw the same share of its cap as the others."""
    is_read = power_w > 0
    if is_read.all():
        return float(power_w.sum())
    if is_read.mean() < _LEAST_READ:
        return math.nan
    return float(power_w[is_read].sum() * caps_w.sum() / caps_w[is_read].sum())
