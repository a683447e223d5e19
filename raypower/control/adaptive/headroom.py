"""Finds the GPUs that have no use for more watts, and those that do not use the ones they have."""

import numpy as np

from raypower.arrays import Flags, Floats
from raypower.measure.reading import Reading

# A cap this far above the mean draw may still clip bursts. The wider margin applies when
# throttle reasons are missing, thermal or external.
_ABOVE_DRAW = 1.04
_ABOVE_DRAW_NO_REASONS = 1.12
# A raise is judged once it is this large in ln(cap), and useless under this elasticity.
_JUDGED_RAISE = 0.05
_USELESS = 0.04
_JUDGED_STEPS = 3
_FIRST_RETRY_STEPS = 40
# The rows of the means that it keeps.
_CAP, _DRAW, _CLOCK, _ARRIVAL, _TEMP = range(5)


class Headroom:
    """Believes throttle reasons where there are any, and otherwise what a raise did."""

    def __init__(self, count: int) -> None:
        # The cap above which a GPU is guessed to run no faster, until a cut has tested that.
        self.reach_w: Floats = np.full(count, np.inf)
        self._tested: Flags = np.zeros(count, dtype=bool)
        self._useful_w: Floats = np.full(count, np.inf)
        self._retry_step = np.zeros(count)
        self._retry_after_steps = np.full(count, float(_FIRST_RETRY_STEPS))
        # Means since the caps last changed.
        self._now: Floats = np.full((5, count), np.nan)
        self._before_raise: Floats = self._now.copy()
        self._steps = 0

    def see(self, reading: Reading, moved: bool) -> None:
        row = np.array(
            [reading.cap_w, reading.power_w, reading.clock_mhz, reading.arrival_s, reading.temp_c]
        )
        if moved:
            rising = reading.cap_w >= self._now[_CAP]
            self._tested |= (
                ~rising & (reading.cap_w <= 1.02 * self.reach_w) & (self.reach_w < np.inf)
            )
            fresh = rising & np.isnan(self._before_raise[_CAP])
            self._before_raise[:, fresh] = self._now[:, fresh]
            self._before_raise[:, ~rising] = np.nan
            self._steps = 0
        self._steps += 1
        mean = self._now + (row - self._now) / min(self._steps, 20)
        self._now = np.where(np.isnan(mean), row, mean)

    def update(self, reading: Reading, last: Flags, noise: float) -> Floats:
        """The highest cap that each GPU has a use for. `last` marks those that hold the step."""
        has_reasons, capped = reading.throttled_by("power")
        self._guess_reach(reading, has_reasons, capped)
        if self._steps >= _JUDGED_STEPS:
            self._judge_raises(reading.step, ~has_reasons, last, noise)
        self._useful_w[(reading.step >= self._retry_step) | capped] = np.inf
        self.reach_w = np.minimum(self.reach_w, self._useful_w)
        return np.where(has_reasons & ~capped, reading.cap_w, self._useful_w)

    def _guess_reach(self, reading: Reading, has_reasons: Flags, capped: Flags) -> None:
        free = has_reasons & ~reading.throttled_by("thermal", "external")[1]
        guess_w = self._now[_DRAW] * np.where(free, _ABOVE_DRAW, _ABOVE_DRAW_NO_REASONS)
        idle = (guess_w < reading.cap_w) & ~capped & ~self._tested
        self.reach_w = np.where(idle, guess_w, np.inf)

    def _judge_raises(self, step: int, lacks_reasons: Flags, last: Flags, noise: float) -> None:
        cap, clock, arrival = np.log(self._now / self._before_raise)[[_CAP, _CLOCK, _ARRIVAL]]
        # With no clock to go by, only a GPU that waits for no other shows its own speed.
        gained = np.where(np.isnan(clock) & last, 2 * np.sqrt(noise / self._steps) - arrival, clock)
        heating = self._now[_TEMP] - self._before_raise[_TEMP] > 3
        judged = (cap > _JUDGED_RAISE) & lacks_reasons
        useless = judged & (gained < _USELESS * cap) & ~heating
        self._useful_w[useless] = self._before_raise[_CAP, useless]
        # Something else may have slowed it just then, so it is tried again, ever more seldom.
        self._retry_step[useless] = step + self._retry_after_steps[useless]
        self._retry_after_steps[useless] *= 4
        self._before_raise[:, useless | (judged & (gained > 3 * _USELESS * cap))] = np.nan
