"""Estimates what `gpu-red` saves, from the baseline blocks that its controller runs anyway."""

import math
from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats
from raypower.measure.block_comparison import BlockStep, Effect
from raypower.measure.phase import Phase
from raypower.measure.reading import Reading
from raypower.measure.saving import Interval, Saving, add_intervals
from raypower.measure.step_changes import Finding, StepChanges
from raypower.measure.workload_saving import Workload

# Standard errors in half of a 95% interval. It is above 1.96, as the errors are estimates too.
_Z = 2.1
# A block is too short for temperatures to settle. This share of the watts cut may hide in that.
_THERMAL_ERROR = 0.025
# A watt of cut does not do the same at every depth. This is the standard deviation of what it
# saves, at a cut that is e times as deep as the one that was compared.
_DEPTH_ERROR = 0.25
# Where no block was compared, a watt of cut saves from the first of these watts to the second.
_POSSIBLE_ENERGY = (-0.1, 1.0)
_POSSIBLE_POWER = (0.0, 1.0)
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


class _Totals(NamedTuple):
    """Joules saved, joules less drawn in the same time, and seconds added, over some workloads.

    Those with no comparison are not in the intervals, and only have their `unmeasured_j` of cut.
    """

    saved_j: Interval = Interval()
    less_j: Interval = Interval()
    added_s: Interval = Interval()
    measured_j: float = 0.0
    unmeasured_j: float = 0.0
    blocks: int = 0

    def plus(self, workload: Workload) -> "_Totals":
        if not workload.cut_j:
            return self
        evidence = workload.evidence()
        if not evidence.energy.size:
            return self._replace(unmeasured_j=self.unmeasured_j + workload.cut_j)
        unlike_j = workload.unlike_j(evidence.log_cut.mean().value)
        bias_j = math.hypot(_THERMAL_ERROR * workload.cut_j, _DEPTH_ERROR * unlike_j)

        def add(total: Interval, effect: Effect, bias: float) -> Interval:
            value = effect.value * workload.cut_j
            margin = _Z * math.hypot(effect.error * workload.cut_j, bias)
            return add_intervals([total, Interval(value, value - margin, value + margin)])

        return _Totals(
            saved_j=add(self.saved_j, evidence.energy.mean(), bias_j),
            less_j=add(self.less_j, evidence.power.mean(), bias_j),
            added_s=add(self.added_s, evidence.time.mean(), bias_j / workload.baseline_w),
            measured_j=self.measured_j + workload.cut_j,
            unmeasured_j=self.unmeasured_j,
            blocks=self.blocks + evidence.blocks,
        )

    def with_unmeasured(self, measured: Interval, low: float, high: float) -> Interval:
        """The rest is taken to be like what was measured, but may be from `low` to `high`."""
        likely = measured.value / self.measured_j if self.measured_j else 0.0
        each = Interval(min(max(likely, low), high), low, high)
        return add_intervals([measured, each.times(self.unmeasured_j)])


class SavingMeter:
    """Splits a run where its steps or its baseline change, and compares only within each part.

    Its memory is bounded, and `saving` does no work unless a step has come since the last call.
    """

    def __init__(self) -> None:
        self._changes = StepChanges()
        # The last is the current one.
        self._workloads: list[Workload] = []
        self._forgotten = _Totals()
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
        for waiting, is_asked in self._waiting:
            is_stall = finding is Finding.USUAL and waiting is not step
            workload.see(waiting._replace(is_odd=True) if is_stall else waiting, is_asked)
        self._waiting.clear()

    def saving(self) -> Saving:
        if self._saving is None:
            self._saving = self._add_up()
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
            return BlockStep(float(reading.step_s), power_w, cut_w=0.0, is_odd=False)
        cut_w = _distance_w(reading.cap_w, baseline_w)
        if _distance_w(tuned_w, baseline_w):
            return BlockStep(float(reading.step_s), power_w, cut_w, is_odd=False)
        # Caps that have yet to follow a new budget are no cut of the policy's.
        is_behind = cut_w > _SAME_BASELINE * baseline_w.sum()
        return BlockStep(float(reading.step_s), power_w, cut_w=0.0, is_odd=bool(is_behind))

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
        # The job may be back at a workload that it had before, under the same baseline.
        near = self._changes.tolerance / 2
        known = (w for w in self._workloads if has_baseline(w) and abs(w.level - level) < near)
        workload = next(known, None) or Workload(level, baseline_w)
        # One with no cut holds nothing, and a budget's ramp makes many of those.
        others = [w for w in self._workloads if w is not workload and w.cut_j]
        self._workloads = [*others, workload]
        if len(self._workloads) > _WORKLOADS_KEPT:
            self._forgotten = self._forgotten.plus(self._workloads.pop(0))
        return workload

    def _add_up(self) -> Saving:
        totals = self._forgotten
        for workload in self._workloads:
            totals = totals.plus(workload)
        saved_j = totals.with_unmeasured(totals.saved_j, *_POSSIBLE_ENERGY)
        if not self._read_s:
            return Saving(saved_j)
        used_j = self._read_j * self._steps_s / self._read_s
        less_j = totals.with_unmeasured(totals.less_j, *_POSSIBLE_POWER)
        # Speed falls by no larger a share than the power does.
        added_s = totals.with_unmeasured(totals.added_s, 0.0, self._steps_s / used_j)
        return Saving(
            saved_j=saved_j,
            speed=_as_fall(added_s, self._steps_s),
            power=_as_fall(less_j, used_j + max(less_j.value, 0.0)),
            used_j=used_j,
            blocks=totals.blocks,
        )


def _as_fall(amount: Interval, whole: float) -> Interval:
    return Interval(-amount.value / whole, -amount.high / whole, -amount.low / whole)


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
