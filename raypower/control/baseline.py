"""Blocks of steps at the untuned caps, against which the tuned ones are judged."""

import numpy as np

from raypower.arrays import Floats
from raypower.measure.phase import Phase

# Caps that have not arrived after this many steps, and this long, are not coming.
_PATIENCE_STEPS = 60
_PATIENCE_S = 20.0


class Baseline:
    """The controller asks here for baseline steps, and is told which steps those were.

    Steps are told apart by the caps in force, so it does not matter how late caps land.
    """

    def __init__(self, caps_w: Floats) -> None:
        self.caps_w = caps_w
        self.reason = ""
        self._wanted_steps = 0
        self._returning = False
        self._waited_steps = 0
        self._left_w = caps_w

    @property
    def is_wanted(self) -> bool:
        return self._wanted_steps > 0

    def ask(self, steps: int, reason: str) -> None:
        if not self.is_wanted:
            self.reason = reason
            self._waited_steps = 0
        self._wanted_steps = max(self._wanted_steps, steps)

    def see(self, in_force_w: Floats, tuned_w: Floats, step_s: float) -> Phase:
        """Count one step, which ran under `in_force_w`."""
        if not (self.is_wanted or self._returning):
            self._left_w = tuned_w
            return Phase.TUNED
        self._waited_steps += 1
        if not self.is_wanted and _has_arrived(in_force_w, self.caps_w, tuned_w):
            self._returning = False
            return Phase.TUNED
        if _has_arrived(in_force_w, self._left_w, self.caps_w):
            if self.is_wanted:
                self._wanted_steps -= 1
                self._returning = True
                self._waited_steps = 0
            phase = Phase.BASELINE
        else:
            phase = Phase.BETWEEN
        if self._waited_steps > max(_PATIENCE_STEPS, _PATIENCE_S / step_s):
            self._returning = self.is_wanted
            self._wanted_steps = 0
            self._waited_steps = 0
        return phase


def _has_arrived(in_force_w: Floats, from_w: Floats, to_w: Floats) -> bool:
    """Whether all but a twentieth of the way is done. Devices round, some to several watts."""
    way_w = np.abs(to_w - from_w)
    left_w = np.maximum(np.abs(to_w - in_force_w) - np.minimum(way_w / 2, 0.008 * to_w), 0.0)
    return bool(np.minimum(left_w, way_w).sum() <= 0.05 * way_w.sum())
