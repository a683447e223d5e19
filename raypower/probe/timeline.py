"""One step's stamps, and the marks that they give.

A mark is a rank's own time: its arrival at a point, less the stretches before it in which it
waited for the others or for its host.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from raypower.probe.clocks import END, Clock, Times
from raypower.protocol.blindness import Blindness
from raypower.protocol.work import Work

# A clock's slots. Those from 1 up are for gradients, or for `raypower.mark()`.
START = 0
PASS_START = -2
FORWARD_END = -3
BACKWARD_END = -4
_FIRST_PAUSE = 100

# With the start, the forward pass's end and the step's end, a plain step has 15 stamps.
INNER_MARKS = 12
# A pause takes two stamps. These bound a step's cost on a GPU, where a stamp is an event.
_MOST_PAUSES_BEFORE_START = 8
_MOST_PAUSES = 32
# These are kept for the gaps between passes, once the others are used up.
_SPARE_PAUSES = 4

Phases = tuple[float | None, float | None, float | None]
WorkReader = Callable[[Times], Work | None]
Thing = TypeVar("Thing")


class Timing(NamedTuple):
    """One rank's step. It has either marks, or in `blindness` the reason why it has none.

    A hybrid job's step has `work` beside its `blindness`.
    `start_s` is on the host's monotonic clock. `phases_s` has the forward pass, the backward pass
    and the wait at the last collective.
    """

    number: int
    start_s: float
    step_s: float
    marks_s: tuple[float, ...] = ()
    phases_s: Phases = (None, None, None)
    blindness: Blindness | None = None
    work: Work | None = None


class Pauses:
    """Stamps the stretches of one step that are not the rank's own time. They may nest."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._depth = 0
        self._is_timed = False
        self._most = _MOST_PAUSES_BEFORE_START
        self.count = 0

    def start_compute(self) -> None:
        self._most = self.count + _MOST_PAUSES

    @property
    def are_used_up(self) -> bool:
        return self.count >= self._most

    def begin(self, *, timed: bool = True, may_use_spare: bool = False) -> None:
        self._depth += 1
        is_outermost = self._depth == 1
        has_room = self.count < self._most + (_SPARE_PAUSES if may_use_spare else 0)
        if timed and is_outermost and has_room and self._clock.is_on_stream():
            self._clock.stamp(_FIRST_PAUSE + 2 * self.count)
            self._is_timed = True
            self.count += 1

    def end(self) -> None:
        self._depth = max(0, self._depth - 1)
        if self._depth == 0 and self._is_timed:
            self._clock.stamp(_FIRST_PAUSE + 2 * self.count - 1)
            self._is_timed = False


@dataclass(frozen=True, slots=True)
class Stamped:
    """A step whose times may still be on the device, and how to read them.

    `slots` has the stamps that are its marks. If that is None, they come from its pauses.
    """

    number: int
    start_s: float
    passes: int = 1
    pauses: int = 0
    slots: tuple[int, ...] | None = None
    blindness: Blindness | None = None
    work: WorkReader | None = None

    def timing(self, times_s: Times) -> Timing:
        if self.blindness:
            work = self.work(times_s) if self.work else None
            step_s = times_s[END]
            return Timing(self.number, self.start_s, step_s, blindness=self.blindness, work=work)
        slots = range(_FIRST_PAUSE, _FIRST_PAUSE + 2 * self.pauses, 2)
        pauses_s = [(times_s[slot], times_s.get(slot + 1, math.inf)) for slot in slots]
        if self.slots is None:
            marks_s = _forward_marks_s(times_s[START], pauses_s)
        else:
            marks_s = [_own_s(times_s.get(slot, math.nan), pauses_s) for slot in self.slots]
        phases_s = self._phases_s(times_s)
        return Timing(self.number, self.start_s, times_s[END], tuple(marks_s), phases_s)

    def _phases_s(self, times_s: Times) -> Phases:
        """Only the last pass is timed, and stands for the others."""
        if FORWARD_END not in times_s:
            return None, None, None
        forward_end_s = times_s[FORWARD_END]
        forward_s = forward_end_s - times_s.get(PASS_START, times_s[START])
        gradients_s = [at_s for slot, at_s in times_s.items() if START < slot < _FIRST_PAUSE]
        ready_s = max(gradients_s, default=times_s.get(BACKWARD_END, times_s[END]))
        wait_s = times_s[END] - ready_s if gradients_s else None
        return self.passes * forward_s, self.passes * (ready_s - forward_end_s), wait_s


def spaced(things: Sequence[Thing], most: int) -> list[Thing]:
    """Evenly spaced ones, the last among them."""
    if len(things) <= most:
        return list(things)
    places = np.linspace(len(things) - 1, 0, most).round().astype(int)
    return [things[place] for place in places[::-1]]


def _own_s(at_s: float, pauses_s: list[tuple[float, float]]) -> float:
    paused_s = sum(min(at_s, end_s) - begin_s for begin_s, end_s in pauses_s if begin_s < at_s)
    return max(at_s - paused_s, 0.0)


def _forward_marks_s(start_s: float, pauses_s: list[tuple[float, float]]) -> list[float]:
    """The start, and then the compute so far at each pause.

    The later marks leave out the host's time before the start. They cover only a part of the
    step, and beside that a small lag of the host would look like a slow GPU.
    """
    host_s = _own_s(start_s, pauses_s)
    reached_s = [begin_s for begin_s, _ in pauses_s if begin_s >= start_s]
    own_s = (_own_s(at_s, pauses_s) for at_s in spaced(reached_s, INNER_MARKS + 1))
    return [host_s, *(max(at_s - host_s, 0.0) for at_s in own_s)]
