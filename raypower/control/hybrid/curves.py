"""Learns how each GPU's busy time responds to its cap.

A slope is the fall in ln(busy time) for a rise in ln(cap). In every public sweep it grows about
linearly as ln(cap) falls. The job's GPUs share that line, and each has its own offset from it.
The two are estimated apart (Friedland's two-stage filter), in time linear in the GPUs.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raypower.arrays import Flags, Floats

# Before any move: the job's slope at its first caps, its bend, and their standard deviations.
_FIRST_LINE = np.array([0.45, 0.8])
_FIRST_LINE_DEVIATIONS = np.array([0.3, 0.7])
_FIRST_OFFSET_DEVIATION = 0.08
_SLOPE_RANGE = (0.03, 2.0)
_BEND_RANGE = (0.3, 5.0)
# For each unit of ln(cap) moved: the variance that an offset gains.
_OFFSET_DRIFT = 0.02
# Temperatures follow a move, and add this standard deviation to ln(busy time) for each unit.
_THERMAL_DRIFT = 0.02
# Beyond this many standard deviations, a move has met a knee in the GPU's curve.
_KNEE_Z = 3.5
# The variance of a busy time that is not known at all.
_UNKNOWN = 1e4


class Curves(NamedTuple):
    """Each GPU's ln(busy time) near the cap that it has. `bend` is the slope's growth."""

    log_cap: Floats
    log_busy: Floats
    slope: Floats
    bend: float

    def slope_at(self, log_cap: Floats) -> Floats:
        return np.maximum(self.slope + self.bend * (self.log_cap - log_cap), self.slope / 2)

    def log_busy_at(self, log_cap: Floats) -> Floats:
        midway_slope = self.slope_at((log_cap + self.log_cap) / 2)
        return np.asarray(self.log_busy - midway_slope * (log_cap - self.log_cap))


@dataclass(frozen=True, eq=False)
class Estimate:
    """A Kalman filter's state, as a value.

    `own` is `[gpu, 2]`: its ln(busy time) and its slope's offset, with `covariance`.
    `line` is the job's slope and bend. `sensitivity` is how `own` would change with those.
    """

    first_log_cap: Floats
    log_cap: Floats
    own: Floats
    covariance: Floats
    sensitivity: Floats
    line: Floats
    line_covariance: Floats

    @classmethod
    def first(cls, log_cap: Floats) -> "Estimate":
        count = len(log_cap)
        return cls(
            first_log_cap=log_cap,
            log_cap=log_cap,
            own=np.zeros((count, 2)),
            covariance=np.tile(np.diag([_UNKNOWN, _FIRST_OFFSET_DEVIATION**2]), (count, 1, 1)),
            sensitivity=np.zeros((count, 2, 2)),
            line=_FIRST_LINE,
            line_covariance=np.diag(_FIRST_LINE_DEVIATIONS**2),
        )

    @property
    def variance(self) -> Floats:
        """Of each ln(busy time)."""
        return self.covariance[:, 0, 0]

    @property
    def is_known(self) -> bool:
        return bool(self.variance.max() < _UNKNOWN / 2)

    def curves(self, deviations: float = 0.0) -> Curves:
        """With `deviations`, the slopes and the bend are that many standard deviations steeper."""
        terms = self._line_terms(self.log_cap)
        by_line = terms + self.sensitivity[:, 1]
        variance = ((by_line @ self.line_covariance) * by_line).sum(axis=1)
        variance += self.covariance[:, 1, 1]
        slope = np.clip(terms @ self.line + self.own[:, 1], *_SLOPE_RANGE)
        bend = np.clip(self.line[1], *_BEND_RANGE) + deviations * _FIRST_LINE_DEVIATIONS[1]
        return Curves(self.log_cap, self.own[:, 0], slope + deviations * np.sqrt(variance), bend)

    def moved_to(self, log_cap: Floats) -> "Estimate":
        cut = self.log_cap - log_cap
        terms = cut[:, None] * self._line_terms((self.log_cap + log_cap) / 2)
        effect = np.tile(np.eye(2), (len(cut), 1, 1))
        effect[:, 0, 1] = cut
        own = self.own.copy()
        own[:, 0] += cut * own[:, 1] + terms @ self.line
        sensitivity = effect @ self.sensitivity
        sensitivity[:, 0] += terms
        covariance = self.covariance.copy()
        covariance[:, 1, 1] += _OFFSET_DRIFT * np.abs(cut)
        covariance = effect @ covariance @ effect.swapaxes(1, 2)
        covariance[:, 0, 0] += (_THERMAL_DRIFT * cut) ** 2
        return replace(
            self, log_cap=log_cap, own=own, covariance=covariance, sensitivity=sensitivity
        )

    def forgetting(self, gpus: Flags) -> "Estimate":
        """These GPUs' busy times have changed for some other reason than their caps."""
        covariance = self.covariance.copy()
        covariance[gpus, 0, 0] = _UNKNOWN
        return replace(self, covariance=covariance)

    def updated(
        self, log_busy: Floats, noise: Floats, shared_noise: float, cut: Floats
    ) -> "Estimate":
        """Take mean busy times, measured since a `cut`.

        `noise` is each one's variance, and `shared_noise` that of an error which all have.
        """
        innovation = log_busy - self.own[:, 0]
        weight = 1 / (self.variance + noise)
        # The shared error is solved for with the line, so that it is not taken for a slope.
        terms = np.column_stack([self.sensitivity[:, 0], np.ones(len(weight))])
        information = terms.T @ (weight[:, None] * terms)
        information[:2, :2] += np.linalg.inv(self.line_covariance)
        information[2, 2] += 1 / shared_noise
        joint_covariance = np.linalg.inv(information)
        change = joint_covariance @ (terms.T @ (weight * innovation))
        innovation -= terms @ change

        excess = np.maximum(innovation**2 - _KNEE_Z**2 / weight, 0.0)
        # A move too small to explain the surprise leaves the slope alone.
        knee = np.column_stack([np.ones(len(cut)), cut / (cut**2 + excess + 1e-12)])
        covariance = self.covariance + excess[:, None, None] * knee[:, :, None] * knee[:, None, :]
        gain = covariance[:, 0] / (covariance[:, 0, 0] + noise)[:, None]
        return replace(
            self,
            own=self.own + self.sensitivity @ change[:2] + gain * innovation[:, None],
            covariance=covariance - gain[:, :, None] * covariance[:, None, 0],
            sensitivity=self.sensitivity - gain[:, :, None] * self.sensitivity[:, None, 0],
            line=self.line + change[:2],
            line_covariance=joint_covariance[:2, :2],
        )

    def _line_terms(self, log_cap: Floats) -> Floats:
        """`[gpu, 2]`: what the job's slope and its bend are multiplied by, at these caps."""
        return np.column_stack([np.ones(len(log_cap)), self.first_log_cap - log_cap])
