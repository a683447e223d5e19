"""Learns which groups of a pipeline give back the watts that a cut takes from them.

A chip that seldom reaches its cap is slowed by a cut as much as another, and saves far less.
"""

import numpy as np

from raypower.arrays import Floats
from raypower.measure.layout import Layout
from raypower.measure.reading import Reading

# A GPU that waits draws about this share of its ceiling, with this standard deviation.
WAITING_SHARE = 0.25
_WAITING_DEVIATION = 0.1
# The standard deviation among groups of their draw while they compute, as a share of the cap.
_DRAW_SPREAD = 0.04
# What a cut saves, net of the longer compute, goes as about this power of draw over cap.
_KNEE = 14
_LEAST_YIELD = 0.1
_MEMORY_STEPS = 20


class Draws:
    """Sensors are only a hint. Without them, or if they are noisy, all groups count alike."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # By group: its draw and its ceiling over its cap, and the share of the step it computes.
        self._means: Floats = np.zeros((3, layout.group_count))
        self._noise = 0.0
        self._steps = 0
        self._waiting_share = WAITING_SHARE

    def learn(self, reading: Reading, ceiling_w: Floats, is_tuned: bool) -> None:
        assert reading.busy_s is not None
        if self._layout.stage_count == 1 or np.isnan(reading.power_w).any():
            return
        duty = np.minimum(reading.busy_s / reading.step_s, 1.0)
        by_gpu = (reading.power_w / reading.cap_w, ceiling_w / reading.cap_w, duty)
        innovation = np.array([self._layout.group_means(row) for row in by_gpu]) - self._means
        self._steps = min(self._steps + 1, _MEMORY_STEPS)
        if self._steps > 1:
            self._noise += (float(innovation[0].var()) - self._noise) / (self._steps - 1)
        self._means += innovation / self._steps
        if not is_tuned:
            self._waiting_share = self._fit_waiting_share()

    def yields(self) -> Floats:
        """For each GPU, what a cut saves there over what it saves at best."""
        if self._steps < _MEMORY_STEPS / 2:
            return np.ones(len(self._layout.group))
        draw, ceiling, duty = self._means
        reach = np.clip((draw - self._waiting_share * ceiling * (1 - duty)) / duty, 0.1, 1.0)
        error = self._noise / self._steps / float(duty.mean()) ** 2
        trust = _DRAW_SPREAD**2 / (_DRAW_SPREAD**2 + error)
        yields = np.maximum((reach / reach.max()) ** (_KNEE * trust), _LEAST_YIELD)
        return np.asarray(yields[self._layout.group])

    def _fit_waiting_share(self) -> float:
        """At the same caps, stages that wait for longer show what waiting draws."""
        draw, ceiling, duty = self._means
        waiting = ceiling * (1 - duty) / duty
        waiting -= waiting.mean()
        prior = (_DRAW_SPREAD / _WAITING_DEVIATION) ** 2
        fitted = (waiting @ (draw / duty) + prior * WAITING_SHARE) / (waiting @ waiting + prior)
        return float(np.clip(fitted, 0.0, 2 * WAITING_SHARE))
