"""Turns what has been learned about the GPUs' pace into the caps that would even it out."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raypower.arrays import Floats
from raypower.control.adaptive.pace import Pace
from raypower.control.bounds import Bounds

# The most that one move changes ln(cap): what was learned holds only nearby.
_STRIDE = 0.15
# A leader this far ahead, beyond what jitter can make up, gains the job nothing from more watts.
_AMPLE_LEAD = 0.005


def softness(pace: Pace) -> float:
    """The scale at which a soft maximum of the mean latenesses matches the expected last arrival.

    Jitter makes a step longer when many GPUs are nearly last. This is what prices that.
    """
    count = max(2, len(pace.lateness))
    # Within 3% of the expected largest of `count` normal values, from 2 to 100,000.
    largest = math.sqrt(2 * math.log(count)) - 0.66 * math.pow(count, -0.04)
    return math.sqrt(pace.noise + float(np.median(pace.variance))) * largest / math.log(count)


def last_arrival(lateness: Floats, scale: float) -> float:
    latest = float(lateness.max())
    return latest + scale * math.log(float(np.exp((lateness - latest) / scale).sum()))


def odds_of_last(lateness: Floats, scale: float) -> Floats:
    odds = np.exp((lateness - lateness.max()) / scale)
    return np.asarray(odds / odds.sum())


@dataclass(frozen=True, eq=False)
class Planner:
    """Plans from the caps in force. `useful_w` is the highest cap that each GPU has a use for.

    Under `reach_w` a cap starts to bite. `gain` is the share of each correction to make.
    """

    pace: Pace
    bounds: Bounds
    caps_w: Floats
    useful_w: Floats
    reach_w: Floats
    gain: float

    def fastest_w(self) -> Floats:
        """The budgets' watts where they shorten the step most. Those that can't stay unspent."""
        best, worst = self._target_range
        caps_w = self.bounds.limits.fill(self._caps_at_w, best, worst)
        ample = _AMPLE_LEAD + self.pace.z_limit * math.sqrt(
            self.pace.noise + self.pace.variance.max()
        )
        # A GPU that is only held back by the stride will go on, and the others must be ready.
        further_w = np.where(caps_w >= self._range_w[1], self._highest_w, caps_w)
        unhurried = float(self.lateness(further_w).max()) - ample
        return np.minimum(caps_w, self._caps_at_w(self._damped_target(unhurried)))

    def thriftiest_w(self, room: float, elasticity: float, crowding: float) -> Floats:
        """The lowest caps that add no more than `room` to ln(step time)."""
        best, worst = self._target_range
        most_w = self.bounds.limits.fill(self._caps_at_w, best, worst)
        for _ in range(16):
            middle = (best + worst) / 2
            caps_w = np.minimum(most_w, self._caps_at_w(middle))
            cut = self.cut(caps_w)
            evening = float(np.log(self._biting_w / np.minimum(caps_w, self.reach_w)).mean()) - cut
            added = elasticity * cut + crowding * evening
            if added <= room and self._saves_energy(caps_w, elasticity):
                best = middle
            else:
                worst = middle
        return np.minimum(most_w, self._caps_at_w(best))

    def lateness(self, caps_w: Floats) -> Floats:
        """Each GPU's expected lateness under these caps, on today's scale."""
        change = np.log(np.minimum(caps_w, self.reach_w) / self._biting_w)
        return np.asarray(self.pace.lateness - self.pace.slope * change)

    def cut(self, caps_w: Floats) -> float:
        """The cut in the last GPU's ln(cap) that would lengthen the step as these caps do."""
        return (last_arrival(self.lateness(caps_w), self._scale) - self._now) / self.pace.slope

    @cached_property
    def _scale(self) -> float:
        return softness(self.pace)

    @cached_property
    def _now(self) -> float:
        return last_arrival(self.pace.lateness, self._scale)

    @cached_property
    def _biting_w(self) -> Floats:
        return np.minimum(self.caps_w, self.reach_w)

    @cached_property
    def _highest_w(self) -> Floats:
        return np.clip(self.useful_w, self.bounds.floor_w, self.bounds.ceiling_w)

    @cached_property
    def _range_w(self) -> tuple[Floats, Floats]:
        floor_w = self.bounds.floor_w
        stride = math.exp(_STRIDE)
        highest_w = np.clip(self.caps_w * stride, floor_w, self._highest_w)
        return np.clip(self._biting_w / stride, floor_w, highest_w), highest_w

    @cached_property
    def _target_range(self) -> tuple[float, float]:
        span = self.pace.slope * (_STRIDE + float(np.log(self.caps_w / self._biting_w).max()))
        lateness = self.gain * self.pace.lateness
        return float(lateness.min()) - span, float(lateness.max()) + span

    def _damped_target(self, lateness: float) -> Floats:
        """The target that brings each GPU to this lateness, given that `gain` damps its move."""
        return np.asarray(lateness - (1 - self.gain) * self.pace.lateness)

    def _caps_at_w(self, target: Floats | float) -> Floats:
        change = (self.gain * self.pace.lateness - target) / self.pace.slope
        lowest_w, highest_w = self._range_w
        return np.minimum(
            np.maximum(self._biting_w * np.exp(np.minimum(change, 3)), lowest_w), highest_w
        )

    def _saves_energy(self, caps_w: Floats, elasticity: float) -> bool:
        """Whether a further cut would take more off the power than it adds to the time."""
        cut = caps_w < self._range_w[1]
        odds = odds_of_last(self.lateness(caps_w), self._scale)
        # No job slows by more than its power falls, whatever one bad estimate says.
        lost = min(elasticity, 1.0) * odds[cut].sum()
        return bool(lost <= caps_w[cut].sum() / caps_w.sum() + 1e-9)
