"""Holds a loop that runs on a CPU to the pace of its simulated GPU."""

import time

from raypower.devices.simulated import SimulatedGpu

# At its nominal clock the GPU takes this many times as long as the CPU. A loop can be held back
# but not hurried, so even the best GPU must be the slower of the two.
_TIMES_THE_CPU = 1.5
# Work that each step has on top, so that in a tiny model the GPUs show above the CPU's noise.
# A step that is sampled has none: it would land in one stretch, and hide a stage's real load.
_EXTRA_WORK_S = 0.1


class SimulatedPace:
    """A loop that calls `users.compute()` paces itself, and is left alone.

    `own` is a second handle to the same GPU. It is read and written once a step.
    """

    def __init__(self, users: SimulatedGpu, own: SimulatedGpu) -> None:
        self._users = users
        self._own = own
        self._slowness = 1.0
        self._extra_s = 0.0
        self._work_s = 0.0
        self._owed_s = 0.0

    def begin_step(self, *, is_sampled: bool = False) -> None:
        if self._users.has_computed:
            return
        # The last step's work is drawn for in this one.
        work_s = self._work_s or _EXTRA_WORK_S
        self._slowness = self._own.compute(work_s) / work_s
        self._extra_s = 0.0 if is_sampled else _EXTRA_WORK_S
        self._work_s = 0.0

    def finish(self, computed_s: float) -> None:
        if self._users.has_computed:
            return
        work_s = _TIMES_THE_CPU * computed_s + self._extra_s
        self._extra_s = 0.0
        self._work_s += work_s
        self._owed_s += work_s * self._slowness - computed_s
        if self._owed_s > 0:
            began_s = time.monotonic()
            time.sleep(self._owed_s)
            # A sleep's overshoot comes off the next.
            self._owed_s -= time.monotonic() - began_s
