"""Learns each GPU's busy time, and how that responds to its cap."""

from typing import NamedTuple

import numpy as np

from raypower.arrays import Flags, Floats
from raypower.control.hybrid.noise import Noise
from raypower.measure.chance import largest_z_by_chance
from raypower.measure.layout import Layout

# A slope is the fall in ln(busy time) for a rise in ln(cap). This is the guess before any move.
_FIRST_SLOPE = 0.5
_FIRST_SLOPE_DEVIATION = 0.3
_SLOPE_RANGE = (0.03, 2.0)
# How far one GPU's slope may be from its stage's, as a share of it.
_SLOPE_SPREAD = 0.2
# In the public sweeps a flat slope grows e-fold as ln(cap) falls by 1/_BEND, up to the steepest.
_BEND = 2.8
_STEEPEST_SLOPE = 1.6
# How far a slope may change beyond that, for each unit of ln(cap) moved.
_SLOPE_DRIFT = 1.0
# With no move and no surprise, it remembers about this many steps.
_MEMORY_STEPS = 100
# A running sum of the innovations notices a GPU that changes by itself.
_DECAY = 0.85
# An innovation is clipped at this many standard deviations.
_OUTLIER_Z = 4.0
# A mean of this many steps is one that a later step can be judged against.
_SETTLED_STEPS = 4


class Curves(NamedTuple):
    """Each GPU's ln(busy time) near the cap that it has."""

    log_cap: Floats
    log_busy: Floats
    slope: Floats

    def slope_at(self, log_cap: Floats) -> Floats:
        bend = _BEND * np.maximum(1 - self.slope / _STEEPEST_SLOPE, 0.0)
        return np.asarray(self.slope * np.exp(bend * (self.log_cap - log_cap)))

    def log_busy_at(self, log_cap: Floats) -> Floats:
        midway_slope = self.slope_at((log_cap + self.log_cap) / 2)
        return np.asarray(self.log_busy - midway_slope * (log_cap - self.log_cap))

    def moved_to(self, log_cap: Floats) -> "Curves":
        slope = np.clip(self.slope_at(log_cap), *_SLOPE_RANGE)
        return Curves(log_cap, self.log_busy_at(log_cap), slope)


class Estimate(NamedTuple):
    """The curves, and the variances of their busy times and slopes.

    A slope's error has a part that its whole stage shares, and one of its own.
    """

    curves: Curves
    variance: Floats
    stage_slope_variance: Floats
    own_slope_variance: Floats

    def steepest(self, deviations: float) -> Curves:
        error = np.sqrt(self.stage_slope_variance + self.own_slope_variance)
        return self.curves._replace(slope=self.curves.slope + deviations * error)


class BusyTimes:
    """Keeps the mean of the steps since the caps last moved, and what was expected of that move.

    The difference between the two corrects the slopes, first by stage and then by GPU.
    """

    def __init__(self, layout: Layout, log_cap: Floats) -> None:
        count = len(log_cap)
        self.noise = Noise(layout)
        self._layout = layout
        self._expected = Estimate(
            curves=Curves(log_cap, np.zeros(count), np.full(count, _FIRST_SLOPE)),
            variance=np.full(count, np.inf),
            stage_slope_variance=np.full(count, _FIRST_SLOPE_DEVIATION**2),
            own_slope_variance=np.full(count, (_SLOPE_SPREAD * _FIRST_SLOPE) ** 2),
        )
        # The last move's cut in ln(cap).
        self._cut: Floats = np.zeros(count)
        self._mean: Floats = np.zeros(count)
        self._steps: Floats = np.zeros(count)
        self._running_sum: Floats = np.zeros(count)
        self._z_limit = largest_z_by_chance(count)

    @property
    def has_estimate(self) -> bool:
        return bool(self._steps.all() or np.isfinite(self._expected.variance).all())

    def learn(self, log_busy: Floats) -> Flags:
        """Take one step. Returns which GPUs have plainly changed by themselves."""
        self.noise.learn(log_busy)
        deviation = np.sqrt(self.noise.total * (1 + 1 / np.maximum(self._steps, 1)))
        size = np.clip((log_busy - self._mean) / deviation, -_OUTLIER_Z, _OUTLIER_Z)
        is_settled = (self._steps >= _SETTLED_STEPS) & self.noise.is_known
        self._running_sum = _DECAY * self._running_sum + size * is_settled
        changed: Flags = np.abs(self._running_sum) * np.sqrt(1 - _DECAY**2) > self._z_limit
        if changed.any():
            self.forget(changed)
        clipped = np.where(is_settled & ~changed, self._mean + size * deviation, log_busy)
        self._steps = np.minimum(self._steps + 1, _MEMORY_STEPS)
        self._mean = self._mean + (clipped - self._mean) / self._steps
        return changed

    def forget(self, gpus: Flags) -> None:
        """These GPUs' busy times have changed for some other reason than their caps."""
        # What the last move taught of the slopes is kept. The busy times go by the means alone.
        self._expected = self.estimate()._replace(variance=np.full(len(gpus), np.inf))
        self._cut = np.zeros(len(gpus))
        self._steps[gpus] = 0
        self._running_sum[gpus] = 0

    def move(self, log_cap: Floats) -> None:
        """Follow the caps in force."""
        estimate = self.estimate()
        cut = estimate.curves.log_cap - log_cap
        curves = estimate.curves.moved_to(log_cap)
        # A move can land node by node, with no step between to learn from.
        self._cut = np.where(self._steps > 0, cut, self._cut + cut)
        drift = (_SLOPE_DRIFT * cut) ** 2
        self._expected = Estimate(
            curves=curves,
            variance=estimate.variance + self.noise.total / _MEMORY_STEPS,
            stage_slope_variance=estimate.stage_slope_variance + self._stage_means(drift),
            own_slope_variance=estimate.own_slope_variance + drift / 4,
        )
        self._steps[:] = 0
        self._running_sum[:] = 0
        self.noise.interrupt()

    def estimate(self) -> Estimate:
        expected = self._expected
        if not self._steps.any():
            return expected
        cut = self._cut
        noise = self.noise.total / np.maximum(self._steps, 1e-9)
        is_comparable = np.isfinite(expected.variance)
        innovation = np.where(is_comparable, self._mean - expected.curves.log_busy, 0.0)
        weight = 1 / (expected.variance + cut**2 * expected.own_slope_variance + noise)

        stage_change, stage_variance = self._stage_slopes(innovation, weight)
        innovation -= cut * stage_change
        own_gain = cut * expected.own_slope_variance * weight
        slope = expected.curves.slope + stage_change + own_gain * innovation
        # The mean is right, but for the share of its surprise that noise explains.
        log_busy = self._mean - noise * weight * innovation
        return Estimate(
            curves=Curves(expected.curves.log_cap, log_busy, np.clip(slope, *_SLOPE_RANGE)),
            variance=noise * (1 - noise * weight),
            stage_slope_variance=stage_variance,
            own_slope_variance=expected.own_slope_variance * (1 - own_gain * cut),
        )

    def _stage_slopes(self, innovation: Floats, weight: Floats) -> tuple[Floats, Floats]:
        """For each GPU: the change in its stage's slope, and the variance that is left."""
        stage = self._layout.stage
        cut = self._cut
        evidence = np.bincount(stage, weight * cut**2)[stage]
        fitted = np.bincount(stage, weight * cut * innovation)[stage] / (evidence + 1e-12)
        # What all GPUs have in common, such as a longer batch, is not averaged away among them.
        shared = (self.noise.common + self.noise.between_groups) / max(self._steps.max(), 1)
        error = 1 / (evidence + 1e-12) + shared / (self._stage_means(cut**2) + 1e-12)
        before = self._expected.stage_slope_variance
        gain = before / (before + error)
        return gain * fitted, (1 - gain) * before

    def _stage_means(self, values: Floats) -> Floats:
        return np.asarray(self._layout.stage_means(values)[self._layout.stage])
