"""Follows each GPU's busy time from step to step, and notices when it changes by itself."""

import numpy as np

from raypower.arrays import Flags, Floats
from raypower.control.hybrid.curves import Estimate
from raypower.control.hybrid.noise import Noise
from raypower.measure.chance import largest_z_by_chance
from raypower.measure.layout import Layout

# With no move and no surprise, it remembers about this many steps.
_MEMORY_STEPS = 100
# What changes later than this many steps after a move is no longer put down to it.
_MOVE_STEPS = 40
# A mean of this many steps is one that a later step can be judged against.
_SETTLED_STEPS = 4
# A running sum of the innovations notices a GPU that changes by itself.
_DECAY = 0.85
# An innovation is clipped at this many standard deviations.
_OUTLIER_Z = 4.0


class BusyTimes:
    """Keeps the mean of the steps since the caps last moved, and what was expected of that move."""

    def __init__(self, layout: Layout, log_cap: Floats) -> None:
        count = len(log_cap)
        self.noise = Noise(layout)
        self._group_count = layout.group_count
        self._expected = Estimate.first(log_cap)
        # The last move's cut in ln(cap).
        self._cut: Floats = np.zeros(count)
        self._mean: Floats = np.zeros(count)
        self._steps: Floats = np.zeros(count)
        self._running_sum: Floats = np.zeros(count)
        self._z_limit = largest_z_by_chance(count)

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
        if self._cut.any() and self._steps.min() >= _MOVE_STEPS:
            self._expected = self.estimate().forgetting(np.ones(len(log_busy), dtype=bool))
            self._cut = np.zeros(len(log_busy))
        return changed

    def forget(self, gpus: Flags) -> None:
        """These GPUs' busy times have changed for some other reason than their caps."""
        self._expected = self._expected.forgetting(gpus)
        self._steps[gpus] = 0
        self._running_sum[gpus] = 0

    def move(self, log_cap: Floats) -> None:
        """Follow the caps in force."""
        estimate = self.estimate()
        cut = estimate.log_cap - log_cap
        # A move can land node by node, with no step between to learn from.
        self._cut = np.where(self._steps > 0, cut, self._cut + cut)
        self._expected = estimate.moved_to(log_cap)
        self._steps[:] = 0
        self._running_sum[:] = 0
        self.noise.interrupt()

    def estimate(self) -> Estimate:
        if not self._steps.all():
            return self._expected
        noise = self.noise
        shared = noise.common + noise.between_groups / self._group_count
        return self._expected.updated(
            self._mean,
            noise=(noise.in_group + noise.between_groups) / self._steps,
            shared_noise=shared / self._steps.max(),
            cut=self._cut,
        )
