"""Tells a simulated GPU when the loop computes, so that it can hold the loop to its own pace."""

import time
from typing import Protocol


class PacedDevice(Protocol):
    def begin_step(self) -> None: ...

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

    def begin_step(self) -> None:
        self._waits = 0
        if self._device:
            self._device.begin_step()

    def start(self) -> None:
        if self._device and self._since_s is None:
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

    def stop(self) -> None:
        """The time since the last `catch_up()` was no compute."""
        self._since_s = None

    def catch_up(self) -> None:
        if self._device and self._since_s is not None and not self._waits:
            self._device.finish(self._now_s() - self._since_s)
            self._since_s = self._now_s()

    def begin_wait(self) -> None:
        self.catch_up()
        self._waits += 1

    def end_wait(self) -> None:
        self._waits = max(0, self._waits - 1)
        if self._since_s is not None:
            self._since_s = self._now_s()
