"""Finds the caps at which a watt buys as much speed on one GPU as on any other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raypower.arrays import Floats
from raypower.control.bounds import Bounds
from raypower.control.hybrid.curves import Curves
from raypower.control.hybrid.draws import WAITING_SHARE
from raypower.control.hybrid.step_model import Softness, StepModel

# The search starts at this softness, where it takes long strides, and ends at the job's own.
_FIRST_SOFTNESS = 0.02
_COOLING_ROUNDS = 24
_LAST_ROUNDS = 8
_MOMENTUM = 0.6
# On a flatter curve than this a round strides no further, or the search would not settle.
_LEAST_SLOPE = 0.4
# A GPU's worth is the ln of what a higher cap gains over what it costs. A round goes by so much.
_MOST_WORTH = 2.0
_WORTH_RANGE = 30.0
_HALVINGS = 14
# Under a budget, watts stay unspent if a share of them gains less than this share of speed.
_WATTS_IN_SPEED = 0.002
# However steep its curve, a cut is taken to save at least this share of its watts.
_LEAST_SAVING = 0.05


@dataclass(frozen=True, eq=False)
class Planner:
    """Plans from the caps in force, and changes no ln(cap) by more than `stride`.

    `share` is the part of the step that `model` accounts for.
    `yields` has the share of a cut that each GPU is expected to save.
    """

    curves: Curves
    model: StepModel
    softness: Softness
    share: float
    yields: Floats
    bounds: Bounds
    stride: float

    @cached_property
    def caps_w(self) -> Floats:
        return np.exp(self.curves.log_cap)

    def fastest_w(self) -> Floats:
        """The budgets' watts where they shorten the step most."""
        return self._search(None)

    def thriftiest_w(self, room: float) -> Floats:
        """The caps of least energy that add no more than `room` to ln(step time)."""
        return self._search(room)

    def added(self, caps_w: Floats) -> float:
        """What these caps would add to ln(step time)."""
        return self.added_by(self.curves.log_busy_at(np.log(caps_w)))

    def added_by(self, log_busy: Floats) -> float:
        return self.share * (self.model.log_time(log_busy, self.softness) - self._log_time)

    def energy_saved(self, caps_w: Floats) -> float:
        """As a share of the step's energy.

        A cap that does not bite yet must be passed before one does, so its cut counts in full too.
        """
        before = self._computing(self.caps_w)
        waiting = float(self._waiting_w.sum())
        freed = before - self._computing(caps_w)
        saved = max(float(self.yields @ freed), freed.sum()) - self.added(caps_w) * waiting
        return float(saved / (before.sum() + waiting))

    @cached_property
    def _log_time(self) -> float:
        return self.model.log_time(self.curves.log_busy, self.softness)

    @cached_property
    def _waiting_w(self) -> Floats:
        return np.minimum(WAITING_SHARE * self.bounds.ceiling_w, self.caps_w)

    @cached_property
    def _range(self) -> tuple[Floats, Floats]:
        floor = np.log(np.maximum(self.bounds.floor_w, 1e-3))
        ceiling = np.log(np.maximum(self.bounds.ceiling_w, 1e-3))
        lowest = np.clip(self.curves.log_cap - self.stride, floor, ceiling)
        return lowest, np.clip(self.curves.log_cap + self.stride, floor, ceiling)

    def _busy_share(self, log_cap: Floats) -> Floats:
        """Of the step as it is now."""
        return np.asarray(self.share * np.exp(self.curves.log_busy_at(log_cap) - self._log_time))

    def _computing(self, caps_w: Floats) -> Floats:
        """What each GPU's compute adds to its mean draw."""
        return self._busy_share(np.log(caps_w)) * (caps_w - self._waiting_w)

    def _search(self, room: float | None) -> Floats:
        """Each round moves every GPU by its worth, less one level that meets the limits."""
        finest = min(self.softness)
        cooling = np.geomspace(max(_FIRST_SOFTNESS, finest), finest, _COOLING_ROUNDS)
        log_cap = np.clip(self.curves.log_cap, *self._range)
        velocity = np.zeros(len(log_cap))
        for scale in [*cooling.tolist(), *[finest] * _LAST_ROUNDS]:
            moved = self._round(log_cap, _MOMENTUM * velocity, self.softness.at_least(scale), room)
            velocity = moved - log_cap
            log_cap = moved
        return np.exp(log_cap)

    def _round(
        self, log_cap: Floats, carried: Floats, softness: Softness, room: float | None
    ) -> Floats:
        slope = self.curves.slope_at(log_cap)
        log_time, weight = self.model.weigh(self.curves.log_busy_at(log_cap), softness)
        gain = self.share * weight * slope
        cost = self._watts_cost(log_cap) if room is None else self._energy_cost(log_cap, slope)
        worth = np.maximum(np.log(gain / cost + 1e-300), -_WORTH_RANGE + _MOST_WORTH)
        # A change of one softness in busy time changes a GPU's weight e-fold.
        reach = min(softness) / np.maximum(slope, _LEAST_SLOPE)
        lowest, highest = self._range

        def log_cap_at(level: Floats | float) -> Floats:
            push = np.minimum(np.maximum(worth - level, -_MOST_WORTH), _MOST_WORTH)
            return np.minimum(np.maximum(log_cap + carried + reach * push, lowest), highest)

        level = 0.0
        if room is not None:
            now = self.model.log_time(self.curves.log_busy, softness)
            left = room - self.share * (log_time - now)
            # Above level 0 a further cut would save no energy.
            level = largest(
                lambda own: float(gain @ (log_cap - log_cap_at(own))) <= left, -_WORTH_RANGE, 0.0
            )
        limits = self.bounds.limits
        return np.log(limits.fill(lambda own: np.exp(log_cap_at(own)), level, _WORTH_RANGE))

    def _watts_cost(self, log_cap: Floats) -> Floats:
        return np.asarray(_WATTS_IN_SPEED * np.exp(log_cap) / self.caps_w.sum())

    def _energy_cost(self, log_cap: Floats, slope: Floats) -> Floats:
        """The energy that a rise in ln(cap) takes, over that of a rise in ln(step time)."""
        caps_w = np.exp(log_cap)
        # A GPU that computes for less time waits for longer.
        added_w = np.maximum(caps_w - slope * (caps_w - self._waiting_w), _LEAST_SAVING * caps_w)
        return np.asarray(self.yields * self._busy_share(log_cap) * added_w / self._waiting_w.sum())


def largest(fits: Callable[[float], bool], low: float, high: float) -> float:
    """The largest value between these that fits, by bisection, or else `low`."""
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if fits(middle):
            low = middle
        else:
            high = middle
    return low
