"""Tells a simulated GPU when the loop computes, so that it can hold the loop to its own pace."""

import math
import time
from typing import Protocol


class PacedDevice(Protocol):
    def begin_step(self, *, is_sampled: bool = False) -> None:
        """In a step that `is_sampled`, any stretch of the compute may stand for the whole."""

    def finish(self, computed_s: float) -> None:
        """Block until the device would have done what the CPU has just done in this time."""


class Pacer:
    """With no device, as on a real GPU, it does nothing."""

    def __init__(self, device: PacedDevice | None) -> None:
        self._device = device
        # When the compute began that the device has yet to finish. None between passes.
        self._since_s: float | None = None
        self._now_s = time.monotonic
        self._waits = 0
        # The compute since the last start, and the most that it may come to.
        self._computed_s = 0.0
        self._most_s = math.inf
        self.is_pacing = device is not None

    def begin_step(self, *, is_sampled: bool = False) -> None:
        self._waits = 0
        if self._device:
            self._device.begin_step(is_sampled=is_sampled)

    def start(self, most_s: float | None = None) -> None:
        """Any time beyond `most_s` is taken for a wait."""
        if self._device and self._since_s is None:
            self._most_s = math.inf if most_s is None else most_s
            self._now_s = time.monotonic
            self._since_s = self._now_s()

    def start_unmarked(self) -> None:
        """Where no pass is seen, compute is the time in which the loop's thread is busy.

        Some waits cannot be seen there. If they were paced, each rank's delay would come back
        multiplied as the other's, without end.
        """
        if self._device:
            self._now_s = time.thread_time
            self._since_s = self._now_s()

    def stop(self) -> float:
        """The time since the last `catch_up()` was no compute. Returns the time that was."""
        computed_s = self._computed_s
        self._since_s = None
        self._computed_s = 0.0
        self._most_s = math.inf
        return computed_s

    def catch_up(self) -> None:
        if self._device and self._since_s is not None and not self._waits:
            computed_s = min(self._now_s() - self._since_s, self._most_s - self._computed_s)
            self._computed_s += computed_s
            self._device.finish(computed_s)
            self._since_s = self._now_s()

    def begin_wait(self) -> None:
        self.catch_up()
        self._waits += 1

    def end_wait(self) -> None:
        self._waits = max(0, self._waits - 1)
        if self._since_s is not None:
            self._since_s = self._now_s()
