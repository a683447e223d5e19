"""Judges a move by the measured step, whatever was expected of it."""

import math
import statistics

from raypower.arrays import Floats

# A move is on trial from the second of its steps to the last of these.
_FEWEST_STEPS = 2
_MOST_STEPS = 40
# It fails if its steps are too long by this many standard errors.
_FAILING_Z = 3.0


class Trial:
    """`before_w` are the caps to go back to, and `before` was their ln(step time).

    The move may add `allowed` to that. `variance` is that of `before`.
    """

    def __init__(self, before_w: Floats, before: float, variance: float, allowed: float) -> None:
        self.before_w = before_w
        self.before = before
        self.variance = variance
        self._allowed = allowed
        self._log_steps: list[float] = []

    @property
    def added(self) -> float:
        """By the lower median, which one checkpoint does not move."""
        return statistics.median_low(self._log_steps) - self.before

    @property
    def is_over(self) -> bool:
        return len(self._log_steps) >= _MOST_STEPS

    def see(self, step_s: float, noise: float) -> bool:
        """Take a step under the move's caps. Returns whether the move has now failed."""
        if self.is_over:
            return False
        self._log_steps.append(math.log(step_s))
        steps = len(self._log_steps)
        error = math.sqrt(self.variance + noise / steps)
        return steps >= _FEWEST_STEPS and self.added > self._allowed + _FAILING_Z * error
