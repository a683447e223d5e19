"""Notices when control is doing a job no good, and names the setting to change."""

import statistics
from collections import deque

import numpy as np

from raypower.arrays import Floats
from raypower.config import Config

_STEPS = 30
_MOVES = 8
_REVERSALS = 6
_MARGIN = 0.015
# A policy that overshoots has this many steps to take that back, before the user is told.
_PATIENCE = 2 * _STEPS


class Advisor:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._steps_s: deque[float] = deque(maxlen=_STEPS)
        self._untuned_s: float | None = None
        self._caps_w: Floats | None = None
        self._move_w: Floats | None = None
        self._reversals: deque[bool] = deque(maxlen=_MOVES)
        self._still_steps = 0
        self._slow_steps = 0

    def see(self, step_s: float, tuned_w: Floats) -> None:
        self._steps_s.append(step_s)
        self._slow_steps = self._slow_steps + 1 if self._is_too_slow() else 0
        before_w = self._caps_w
        self._caps_w = tuned_w
        self._still_steps += 1
        if before_w is None or tuned_w is before_w or np.abs(tuned_w - before_w).max() < 1:
            return
        is_first_move = self._move_w is None
        # After a short warm-up, the only steps to go by are those of cold GPUs, so none are.
        if is_first_move and len(self._steps_s) == _STEPS:
            self._untuned_s = float(np.median(self._steps_s))
        last_w = self._move_w
        self._move_w = tuned_w - before_w
        self._still_steps = 0
        if last_w is not None:
            self._reversals.append(float(self._move_w @ last_w) < -0.5 * float(last_w @ last_w))

    @property
    def _allowed(self) -> float:
        return self._config.max_slowdown if self._config.mode == "gpu-red" else 0.0

    def _is_too_slow(self) -> bool:
        if not self._untuned_s:
            return False
        return statistics.median(self._steps_s) / self._untuned_s - 1 > self._allowed + _MARGIN

    def advice(self) -> list[str]:
        config = self._config
        advice = []
        is_papers_rule = config.policy == "lit-silicon"
        allowed = self._allowed
        if self._slow_steps >= _PATIENCE:
            beyond = f", by more than the {100 * allowed:g}% allowed" if allowed else ""
            remedy = "lower max_slowdown or raise min_cap_w" if allowed else "raise min_cap_w"
            if is_papers_rule:
                remedy = "raise min_cap_w, or set policy to adaptive"
            advice.append(
                f"steps are slower than before the caps moved{beyond}. "
                f"If neither the job nor its budget has changed, {remedy}"
            )
        if sum(self._reversals) >= _REVERSALS and self._still_steps < 10 * _STEPS:
            remedy = "lower max_inc_w or raise window" if is_papers_rule else "raise min_cap_w"
            advice.append(f"the caps swing back and forth; {remedy}")
        has_bound = config.mode == "gpu-red" and "max_slowdown" in config.model_fields_set
        if is_papers_rule and has_bound:
            advice.append("the lit-silicon policy evens out the pace, and ignores max_slowdown")
        return advice
