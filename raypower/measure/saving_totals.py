"""Adds up the evidence of a run's workloads, into a saving and its 95% interval."""

import math
from typing import NamedTuple

from raypower.measure.block_comparison import Effect
from raypower.measure.saving import Interval, Saving
from raypower.measure.workload_saving import Workload

# Standard errors in half of a 95% interval. It is above 1.96, as the errors are estimates too.
_Z = 2.1
# A short block runs on GPUs that the tuned caps have cooled, and that flatters the baseline.
# So a watt of cut may save up to this many watts more than the block shows.
_THERMAL_ALLOWANCE = 0.05
# A watt of cut does not do the same at every depth. This is the standard deviation of what it
# saves, at a cut that is e times as deep as the one that was compared.
_DEPTH_ERROR = 0.2
# Where no block says otherwise, a watt of cut saves from the first of these watts to the second.
_POSSIBLE_ENERGY = (-0.2, 1.0)
_POSSIBLE_POWER = (0.0, 1.0)


class _Sum(NamedTuple):
    """The errors of different workloads come from different blocks, so their variances add up."""

    value: float = 0.0
    variance: float = 0.0

    def plus(self, effect: Effect, cut_j: float, depth_error: float) -> "_Sum":
        variance = (effect.error * cut_j) ** 2 + depth_error**2
        return _Sum(self.value + effect.value * cut_j, self.variance + variance)


class Totals(NamedTuple):
    """Joules saved, joules less drawn in the same time, and seconds added.

    Those are of the `measured_j` of cut. No comparison says what the `unmeasured_j` did.
    """

    saved_j: _Sum = _Sum()
    less_j: _Sum = _Sum()
    added_s: _Sum = _Sum()
    measured_j: float = 0.0
    unmeasured_j: float = 0.0
    blocks: int = 0

    def plus(self, workload: Workload) -> "Totals":
        cut_j = workload.cut_j
        if not cut_j:
            return self
        evidence = workload.evidence()
        blocks = self.blocks + evidence.blocks
        if not (evidence.energy.size and _says_anything(evidence.energy.mean())):
            return self._replace(unmeasured_j=self.unmeasured_j + cut_j, blocks=blocks)
        error_j = _DEPTH_ERROR * workload.unlike_j(evidence.log_cut.mean().value)
        return Totals(
            saved_j=self.saved_j.plus(evidence.energy.mean(), cut_j, error_j),
            less_j=self.less_j.plus(evidence.power.mean(), cut_j, error_j),
            added_s=self.added_s.plus(evidence.time.mean(), cut_j, error_j / workload.baseline_w),
            measured_j=self.measured_j + cut_j,
            unmeasured_j=self.unmeasured_j,
            blocks=blocks,
        )

    def saving(self, used_j: float, steps_s: float) -> Saving:
        """The run's steps used `used_j`, which is 0 if that is not known, and took `steps_s`."""
        thermal_j = _THERMAL_ALLOWANCE * self.measured_j
        saved_j = self._interval(self.saved_j, _POSSIBLE_ENERGY, more=thermal_j)
        if not used_j:
            return Saving(saved_j)
        less_j = self._interval(self.less_j, _POSSIBLE_POWER, more=thermal_j)
        # Speed falls by no larger a share than the power does, and cool GPUs are faster.
        s_per_j = steps_s / used_j
        added_s = self._interval(self.added_s, (0.0, s_per_j), less=thermal_j * s_per_j)
        return Saving(
            saved_j=saved_j,
            speed=added_s.times(1 / steps_s).negated(),
            power=less_j.times(1 / (used_j + max(less_j.value, 0.0))).negated(),
            used_j=used_j,
            blocks=self.blocks,
        )

    def _interval(
        self, measured: _Sum, possible: tuple[float, float], less: float = 0.0, more: float = 0.0
    ) -> Interval:
        """The unmeasured cut may have done anything `possible`.

        It is taken to be like the measured cut, up to as much again, and beyond that to do nothing.
        """
        low, high = possible
        likely = (
            measured.value / max(self.measured_j, self.unmeasured_j) if self.measured_j else 0.0
        )
        rest = Interval(min(max(likely, low), high), low, high).times(self.unmeasured_j)
        margin = _Z * math.sqrt(measured.variance)
        value = measured.value
        return rest.plus(Interval(value, value - margin - less, value + margin + more))


def _says_anything(energy: Effect) -> bool:
    """Whether its interval rules out any of what is possible."""
    low, high = _POSSIBLE_ENERGY
    return energy.value - _Z * energy.error > low or energy.value + _Z * energy.error < high
