"""Learns how much busy times differ from one step to the next, at the same caps."""

import numpy as np

from raypower.arrays import Floats
from raypower.measure.layout import Layout

# A step's change is clipped at this many standard deviations.
_OUTLIER_Z = 4.0
_LEAST_NOISE = 2e-4
# The noise counts as known after this many steps.
_NOISE_STEPS = 4
_LEAST_NOISE_RATE = 0.03


class Noise:
    """Variances from step to step: of a GPU about its group, a group about the job, and the job."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._previous: Floats | None = None
        self._variances: Floats = np.full(3, _LEAST_NOISE**2)
        self._steps = 0

    @property
    def is_known(self) -> bool:
        return self._steps >= _NOISE_STEPS

    @property
    def in_group(self) -> float:
        return float(self._variances[0])

    @property
    def between_groups(self) -> float:
        return float(self._variances[1])

    @property
    def common(self) -> float:
        return float(self._variances[2])

    @property
    def total(self) -> float:
        return float(self._variances.sum())

    def interrupt(self) -> None:
        """The next step is not to be compared with the last."""
        self._previous = None

    def learn(self, log_busy: Floats) -> None:
        previous = self._previous
        self._previous = log_busy
        if previous is None:
            return
        layout = self._layout
        change = log_busy - previous
        of_groups = layout.group_means(change)
        in_groups = change - of_groups[layout.group]
        squares = np.array(
            [
                in_groups @ in_groups / max(len(change) - layout.group_count, 1),
                of_groups.var() * layout.group_count / max(layout.group_count - 1, 1),
                of_groups.mean() ** 2,
            ]
        )
        # The difference of two steps has twice the variance of one.
        squares /= 2
        if self.is_known:
            squares = np.minimum(squares, _OUTLIER_Z**2 * self._variances)
        self._steps += 1
        rate = max(1 / self._steps, _LEAST_NOISE_RATE)
        variances = self._variances + rate * (squares - self._variances)
        self._variances = np.maximum(variances, _LEAST_NOISE**2)
