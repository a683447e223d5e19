"""Learns which kind of schedule a pipeline has, from what each move did to its step."""

import math
from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats
from raypower.control.hybrid.step_model import Places, Schedule, Softness, StepModel
from raypower.measure.layout import Layout

_SCHEDULES = [
    Schedule(alternates, bubble, crowding, in_lockstep)
    for in_lockstep in (False, True)
    for alternates in (True, False)
    for bubble in (1.0, 0.75, 0.5, 0.33, 0.2, 0.1)
    for crowding in (0.0, 0.003, 0.006, 0.01, 0.016, 0.03, 0.06)
]
_USUAL_CROWDING = 0.006
# A misfit is a sum of squared standard errors. Plain 1F1B, the commonest, starts with the least.
_FIRST_MISFIT = np.array(
    [
        2 * (1 - own.bubble)
        + (not own.alternates)
        + 30 * abs(own.crowding - _USUAL_CROWDING)
        + 3 * own.in_lockstep
        for own in _SCHEDULES
    ]
)
# Standard errors of the model itself, in ln(time): for a move, and for a whole step.
_MOVE_ERROR = 0.0005
_STEP_ERROR = 0.01
# No one move adds more than this, and each leaves this share of what came before.
_MOST_MISFIT = 16.0
_MEMORY = 0.95
# Without a pipeline, busy time may cover only a part of the step. It then stands for this share.
_USUAL_SHARE = 0.95
_LEAST_SHARE = 0.5


class Stretch(NamedTuple):
    """Some steps at the same caps: their means, and the variance of the mean ln(step time)."""

    log_busy: Floats
    log_step: float
    variance: float


class ScheduleFit:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._misfit: Floats = _FIRST_MISFIT
        self._models: list[StepModel] = []

    def set_microbatches(self, microbatches: int) -> None:
        if not self._models or self._models[0].microbatches != microbatches:
            self._models = [StepModel(self._layout, microbatches, own) for own in _SCHEDULES]

    def learn(self, before: Stretch, after: Stretch, softness: Softness) -> None:
        """Take the steps on both sides of a move."""
        if self._layout.stage_count == 1:
            return
        added_s = self._times_s(after, softness) - self._times_s(before, softness)
        measured = math.expm1(after.log_step - before.log_step)
        error = added_s / math.exp(before.log_step) - measured
        misfit = error**2 / (before.variance + after.variance + _MOVE_ERROR**2)
        self._misfit = _MEMORY * self._misfit + np.minimum(misfit - misfit.min(), _MOST_MISFIT)

    def best(self, now: Stretch, softness: Softness) -> tuple[StepModel, float]:
        """The likeliest model, and the share of the step that it accounts for."""
        if self._layout.stage_count == 1:
            return self._models[0], _USUAL_SHARE
        shares = self._times_s(now, softness) / math.exp(now.log_step)
        # No path is longer than the step, which rules out too large a bubble at once.
        excess = np.maximum(shares - 1, 0.0)
        index = int(np.argmin(self._misfit + (excess / _STEP_ERROR) ** 2))
        return self._models[index], float(np.clip(shares[index], _LEAST_SHARE, 1.0))

    def _times_s(self, stretch: Stretch, softness: Softness) -> Floats:
        time_s = Places.of(self._layout, stretch.log_busy, softness).time_s
        return np.exp([model.weigh_places(time_s, softness)[0] for model in self._models])


def guess_microbatches(layout: Layout, now: Stretch) -> int:
    """For a job that does not say. All of the step's idle time is taken for the bubble."""
    stage_s = layout.stage_means(np.exp(now.log_busy))
    idle_s = max(math.exp(now.log_step) - stage_s.max(), 0.01 * stage_s.max())
    return max(1, round(float(stage_s.sum() - stage_s.max()) / idle_s))
