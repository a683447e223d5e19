"""Stretches of a step whose times are added up."""

from typing import NamedTuple

from raypower.probe.clocks import Clock, Times


class Slots(NamedTuple):
    """Where a clock has some stretches: each takes two slots in a row."""

    first: int
    stretches: int

    def total_s(self, times_s: Times) -> float:
        begins = range(self.first, self.first + 2 * self.stretches, 2)
        return sum(times_s[begin + 1] - times_s[begin] for begin in begins)


class Stretches:
    """Stamps up to `most` of them in one step. On a GPU each takes two events."""

    def __init__(self, clock: Clock, first_slot: int, most: int) -> None:
        self._clock = clock
        self._first_slot = first_slot
        self._most = most
        self._is_open = False
        self.count = 0

    @property
    def are_used_up(self) -> bool:
        return self.count >= self._most

    @property
    def slots(self) -> Slots:
        return Slots(self._first_slot, self.count)

    def begin(self) -> None:
        if not self._is_open and self.count < self._most:
            self._is_open = True
            self._clock.stamp(self._first_slot + 2 * self.count)

    def end(self) -> None:
        if self._is_open:
            self._is_open = False
            self._clock.stamp(self._first_slot + 2 * self.count + 1)
            self.count += 1
