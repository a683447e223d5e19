"""Learns how much slower the steps are than they would be at the baseline's caps."""

import math

import numpy as np

_BASE, _SLOWDOWN, _ELASTICITY, _CROWDING = range(4)
_FIRST_ELASTICITY, _FIRST_ELASTICITY_DOUBT = 0.6, 0.3
_ELASTICITY_RANGE = (0.1, 1.5)
# Ranks that arrive together contend for hosts and links, so cutting a leader may not be free.
# It is free until steps show otherwise. This is the standard deviation of that first guess.
_FIRST_CROWDING_DEVIATION = 0.1
# Crowding grows as the ranks draw level, so each move adds this times its size to the deviation.
_CROWDING_CHANGE = 3.0
_CROWDING_RANGE = (0.0, 3.0)
# What is learned of crowding holds up to this many times the lead at which it was learned.
# A lead under the least is mostly noise, so it counts as the least.
_CROWDING_REACH = 2.0
_LEAST_LEAD = 0.01
# How far a move's effect may be from the prediction, as a share of it.
_OWN_ANSWER = 0.25
# Standard deviations of what one step may change unseen, in ln(time).
_BASE_DRIFT, _SLOWDOWN_DRIFT = 4e-5, 1e-5
_OUTLIER = 4.0
_LEAST_NOISE = 1e-4
_DECAYS = np.array([0.7, 0.97])
_CHANGED = 4.6


class Slowdown:
    """A Kalman filter on ln(step time): the baseline's, the slowdown, the elasticity, the crowding.

    A step at the baseline's caps shows the first, and any other the sum of the first two, so every
    baseline step ever run counts. Steps under tuned caps cannot tell the job's own drift from the
    caps' doing. Whatever they add is therefore slowdown, until a baseline step shows otherwise.
    """

    def __init__(self) -> None:
        self._state = np.array([0.0, 0.0, _FIRST_ELASTICITY, 0.0])
        self._doubt = np.diag(
            [100.0, 0.0, _FIRST_ELASTICITY_DOUBT**2, _FIRST_CROWDING_DEVIATION**2]
        )
        self._measured_base = math.inf
        self._known_lead = 0.0
        self.noise = _LEAST_NOISE**2
        self._runs = np.zeros(len(_DECAYS))
        self._previous: tuple[float, bool] | None = None
        self._noise_steps = 0

    @property
    def slowdown(self) -> float:
        return float(self._state[_SLOWDOWN]) + self.unverified

    @property
    def unverified(self) -> float:
        """The part of `slowdown` that looks like the job's own drift, and no baseline has seen."""
        return max(0.0, float(self._state[_BASE]) - self._measured_base)

    @property
    def error(self) -> float:
        """The standard error of `slowdown`."""
        return math.sqrt(max(0.0, self._doubt[_SLOWDOWN, _SLOWDOWN]))

    @property
    def elasticity(self) -> float:
        """By how much ln(step time) falls when the last GPU's ln(cap) rises."""
        return float(self._state[_ELASTICITY])

    @property
    def crowding(self) -> float:
        """By how much ln(step time) rises when the leaders' ln(cap) falls towards the last's."""
        return float(self._state[_CROWDING])

    def is_outlier(self, step_s: float, at_baseline: bool) -> bool:
        miss, variance = self._miss(math.log(step_s), at_baseline)
        return self._noise_steps >= 4 and abs(miss) > max(0.01, 6 * math.sqrt(variance))

    def restart(self) -> None:
        """The caps in force are the baseline's, so what looked like slowdown is its own time."""
        fold = np.eye(len(self._state))
        fold[_BASE, _SLOWDOWN] = 1.0
        fold[_SLOWDOWN, _SLOWDOWN] = 0.0
        self._state = fold @ self._state
        self._doubt = fold @ self._doubt @ fold.T
        self._measured_base = math.inf

    def see_lead(self, lead: float) -> None:
        """`lead` is the share of the compute by which the mean GPU is ahead of the last.

        Ranks that are far apart do not crowd, so a much wider lead starts from the first guess.
        """
        if lead < _CROWDING_REACH * self._known_lead:
            return
        self._known_lead = max(lead, _LEAST_LEAD)
        self._state[_CROWDING] = 0.0
        self._doubt[_CROWDING, :] = 0.0
        self._doubt[:, _CROWDING] = 0.0
        self._doubt[_CROWDING, _CROWDING] = _FIRST_CROWDING_DEVIATION**2

    def lose_track(self, by: float, ours: float) -> None:
        """The steps have changed by about this share. The caps can explain `ours` at most."""
        self._doubt[_BASE, _BASE] += by**2
        self._doubt[_SLOWDOWN, _SLOWDOWN] += min(by, ours) ** 2
        self._runs[:] = 0.0
        self._previous = None

    def move(self, cut: float, evening: float, unsure: float) -> None:
        """Follow a move that is worth a `cut` in the last GPU's ln(cap), give or take `unsure`.

        `evening` is how much more than that it took off the GPUs on average.
        """
        effect = np.eye(len(self._state))
        effect[_SLOWDOWN, _ELASTICITY] = cut
        effect[_SLOWDOWN, _CROWDING] = evening
        self._doubt[_CROWDING, _CROWDING] += (_CROWDING_CHANGE * evening) ** 2
        self._doubt[_ELASTICITY, _ELASTICITY] += (self.elasticity * min(0.3, 3 * abs(cut))) ** 2
        self._state = effect @ self._state
        self._doubt = effect @ self._doubt @ effect.T
        self._doubt[_SLOWDOWN, _SLOWDOWN] += self.elasticity**2 * (
            (_OWN_ANSWER * cut) ** 2 + unsure**2
        )
        self._previous = None

    def learn(self, step_s: float, at_baseline: bool, ours: float) -> bool:
        """Take one step. Returns whether the steps have plainly changed by themselves.

        `ours` is the most that the caps can explain of a change. It is 0 while they are untuned.
        """
        time = math.log(step_s)
        self._learn_noise(time, at_baseline)
        if self._noise_steps < 4:
            return False
        self._doubt[_BASE, _BASE] += _BASE_DRIFT**2
        self._doubt[_SLOWDOWN, _SLOWDOWN] += _SLOWDOWN_DRIFT**2 * (ours > 0)
        miss, variance = self._miss(time, at_baseline)
        size = min(max(miss / math.sqrt(variance), -_OUTLIER), _OUTLIER)
        self._runs = _DECAYS * self._runs + size
        changed = bool((np.abs(self._runs) * np.sqrt(1 - _DECAYS**2) > _CHANGED).any())
        if changed:
            self.lose_track(math.sqrt(miss**2 + self.noise), ours)
            miss, variance = self._miss(time, at_baseline)
        seen = np.array([1.0, not at_baseline, 0.0, 0.0])
        gain = self._doubt @ seen / variance
        limit = _OUTLIER * math.sqrt(variance)
        self._state = self._state + gain * min(max(miss, -limit), limit)
        self._doubt = self._doubt - np.outer(gain, gain) * variance
        self._state[_ELASTICITY] = min(
            max(self.elasticity, _ELASTICITY_RANGE[0]), _ELASTICITY_RANGE[1]
        )
        self._state[_CROWDING] = np.clip(self.crowding, *_CROWDING_RANGE)
        if at_baseline or ours == 0:
            self._measured_base = float(self._state[_BASE])
        return changed

    def _miss(self, time: float, at_baseline: bool) -> tuple[float, float]:
        shown = 1 if at_baseline else 2
        variance = float(self._doubt[:shown, :shown].sum())
        return time - float(self._state[:shown].sum()), max(0.0, variance) + self.noise

    def _learn_noise(self, time: float, at_baseline: bool) -> None:
        previous, self._previous = self._previous, (time, at_baseline)
        if previous is None or previous[1] != at_baseline:
            return
        square = (time - previous[0]) ** 2 / 2
        if self._noise_steps >= 4:
            square = min(square, _OUTLIER**2 * self.noise)
        self._noise_steps += 1
        share = max(1 / self._noise_steps, 0.02)
        self.noise = max(_LEAST_NOISE**2, self.noise + share * (square - self.noise))
