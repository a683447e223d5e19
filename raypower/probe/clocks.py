"""When a worker's device reached each point of a step: by the host's clock, or by GPU events."""

import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

import torch

# A host that is further ahead of its GPU than this leaves steps unmeasured, rather than wait.
_MOST_WAITING_STEPS = 16

# By slot. The last is the step's end, and the next step's origin.
Times = dict[int, float]
END = -1


class Clock(Protocol):
    def stamp(self, slot: int) -> None:
        """Note when the device gets here. A later stamp of the same slot replaces this one."""

    def is_on_stream(self) -> bool:
        """Whether the caller's work goes to the stream that is being timed."""

    def close(self, tag: Any) -> Iterator[tuple[Any, Times]]:
        """End the step at its `END` stamp. Yields the steps whose times are now known.

        Times count from the step before's end. A step that is tagged None is not measured.
        """


class HostClock:
    """For a model on the CPU, where the host is the device."""

    def __init__(self) -> None:
        self._origin_s = math.nan
        self._stamps_s: Times = {}

    def stamp(self, slot: int) -> None:
        self._stamps_s[slot] = time.monotonic()

    def is_on_stream(self) -> bool:
        return True

    def close(self, tag: Any) -> Iterator[tuple[Any, Times]]:
        stamps_s = self._stamps_s
        origin_s = self._origin_s
        self._stamps_s = {}
        self._origin_s = stamps_s.get(END, math.nan)
        if tag is not None and not math.isnan(origin_s + self._origin_s):
            yield tag, {slot: at_s - origin_s for slot, at_s in stamps_s.items()}


class EventClock:
    """Records reused timing events on the compute stream, and reads only complete ones.

    It is used from the loop's own hooks alone: a query from another thread can crash a graph
    capture. `cuda` is `torch.cuda`, which serves ROCm too.
    """

    def __init__(self, cuda: Any, device: Any) -> None:
        self._cuda = cuda
        self._device = device
        self._stream: Any = None
        self._free: list[Any] = []
        # Only what was recorded in this step: any other event is stale, or queries as complete.
        self._events: dict[int, Any] = {}
        self._waiting: deque[tuple[Any, dict[int, Any]]] = deque()
        self._origin: Any = None
        self._spoiled = self._gap = False

    def stamp(self, slot: int) -> None:
        if self._cuda.is_current_stream_capturing() or len(self._waiting) >= _MOST_WAITING_STEPS:
            self._spoiled = True
            return
        if not self._events:
            # Backward hooks run on another thread, and some on another stream.
            self._stream = self._cuda.current_stream(self._device)
        if slot not in self._events:
            event = self._free.pop() if self._free else self._cuda.Event(enable_timing=True)
            self._events[slot] = event
        self._events[slot].record(self._stream)

    def is_on_stream(self) -> bool:
        return bool(self._cuda.current_stream(self._device) == self._stream)

    def close(self, tag: Any) -> Iterator[tuple[Any, Times]]:
        events = self._events
        self._events = {}
        whole = END in events and not self._spoiled
        self._spoiled = False
        if whole:
            self._waiting.append((None if self._gap else tag, events))
        else:
            self._free += events.values()
        self._gap = not whole
        if self._cuda.is_current_stream_capturing():
            return
        # One stream runs in order, so a complete end means a complete step.
        while self._waiting and self._waiting[0][1][END].query():
            tag, events = self._waiting.popleft()
            if tag is not None and self._origin is not None:
                yield (
                    tag,
                    {s: self._origin.elapsed_time(event) / 1e3 for s, event in events.items()},
                )
            self._free += [] if self._origin is None else [self._origin]
            self._origin = events.pop(END)
            self._free += events.values()


def clock_for(device: torch.device) -> Clock:
    return EventClock(torch.cuda, device) if device.type == "cuda" else HostClock()
