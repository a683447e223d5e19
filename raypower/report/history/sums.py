"""Adds up the uses in a range of time, from as few buckets as will give the finest answer."""

import math
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from raypower.report.history import schema
from raypower.report.history.retention import DAY_S, QUARTER_S, TOTALS, USES, Table

# The share of a row that lies in the range. The row is spread evenly from `first_s` to `last_s`.
_SHARE = """CASE WHEN last_s > first_s
    THEN max(0, min(last_s, :until - start_s) - max(first_s, :since - start_s)) / (last_s - first_s)
    ELSE first_s >= :since - start_s AND first_s < :until - start_s END"""


@dataclass(slots=True)
class Amounts:
    gpu_s: float = 0.0
    energy_j: float = 0.0
    estimated_j: float = 0.0
    unread_gpu_s: float = 0.0

    def add(self, other: "Amounts") -> None:
        self.gpu_s += other.gpu_s
        self.energy_j += other.energy_j
        self.estimated_j += other.estimated_j
        self.unread_gpu_s += other.unread_gpu_s


class _Stretch(NamedTuple):
    """Whole buckets of one width, or else a part of one bucket."""

    width_s: int
    since_s: float
    until_s: float


class Sums:
    """Every range is from its `since_s` up to its `until_s`, and both are finite."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._age_classes = dict(connection.execute("SELECT start_s, age_class FROM days"))

    def extent_s(self) -> tuple[int, int]:
        """The start of the first UTC day of which anything is known, and the end of the last."""
        return min(self._age_classes, default=0), max(self._age_classes, default=-DAY_S) + DAY_S

    def earliest_s(self) -> float | None:
        """When the first use began."""
        query = "SELECT start_s + first_s FROM totals ORDER BY width_s, start_s LIMIT 2"
        return min((time_s for (time_s,) in self._connection.execute(query)), default=None)

    def days_s(self) -> list[int]:
        """The start of each UTC day of which anything is known."""
        return sorted(self._age_classes)

    def age_class(self, time_s: float) -> int:
        return int(self._age_classes.get(_floor(time_s, DAY_S), 0))

    def finest_s(self, time_s: float) -> int:
        return USES.widths_s(self.age_class(time_s))[0]

    def by_account(self, since_s: float, until_s: float) -> dict[int, Amounts]:
        sums: dict[int, Amounts] = {}
        for stretch in self._cover(since_s, until_s, DAY_S):
            for account, amounts in self._read(USES, stretch):
                if account in sums:
                    sums[account].add(amounts)
                else:
                    sums[account] = amounts
        return sums

    def by_kind(
        self, since_s: float, until_s: float, whole: tuple[float, float]
    ) -> dict[bool, Amounts]:
        """By whether the GPUs are simulated, for one part of the range `whole`.

        The parts add up to `by_account` of the whole, as its ends are prorated in the same way.
        Between those ends, a part that is made of whole quarters of an hour is exact.
        """
        inner_since_s = _ceil(whole[0], max(QUARTER_S, self.finest_s(whole[0])))
        inner_until_s = _floor(whole[1], max(QUARTER_S, self.finest_s(whole[1])))
        first_s = min(max(since_s, inner_since_s), until_s)
        last_s = max(min(until_s, inner_until_s), first_s)
        found = list(self._read(TOTALS, _Stretch(QUARTER_S, first_s, last_s)))
        for end in ((since_s, first_s), (last_s, until_s)):
            found += [(self._kind(key), amounts) for key, amounts in self.by_account(*end).items()]
        sums: dict[bool, Amounts] = {}
        for is_simulated, amounts in found:
            sums.setdefault(bool(is_simulated), Amounts()).add(amounts)
        return sums

    def _kind(self, account: int) -> int:
        query = "SELECT is_simulated FROM accounts WHERE id = ?"
        return int(self._connection.execute(query, (account,)).fetchone()[0])

    def _cover(self, since_s: float, until_s: float, width_s: int) -> Iterator[_Stretch]:
        """The whole buckets of this width, and narrower ones for what is left at each end."""
        first_s = min(_ceil(since_s, width_s), until_s)
        last_s = max(_floor(until_s, width_s), first_s)
        if first_s < last_s:
            yield _Stretch(width_s, first_s, last_s)
        for start_s, end_s in ((since_s, first_s), (last_s, until_s)):
            if start_s >= end_s:
                continue
            narrower_s = [w for w in USES.widths_s(self.age_class(start_s)) if w < width_s]
            if narrower_s:
                yield from self._cover(start_s, end_s, narrower_s[-1])
            else:
                yield _Stretch(width_s, start_s, end_s)

    def _read(self, table: Table, stretch: _Stretch) -> Iterator[tuple[int, Amounts]]:
        width_s, since_s, until_s = stretch
        if since_s >= until_s:
            return
        share = _SHARE if since_s % width_s or until_s % width_s else "1"
        sums = ", ".join(f"total({name} * {share})" for name in schema.USE_AMOUNTS)
        query = f"""
            SELECT account, {sums} FROM {table.name}
            WHERE width_s = :width AND start_s >= :first AND start_s < :until AND {share} > 0
            GROUP BY account"""
        bounds = {"first": _floor(since_s, width_s), "since": since_s, "until": until_s}
        for account, *amounts in self._connection.execute(query, bounds | {"width": width_s}):
            yield account, Amounts(*amounts)


def _floor(time_s: float, width_s: int) -> int:
    return math.floor(time_s / width_s) * width_s


def _ceil(time_s: float, width_s: int) -> int:
    return math.ceil(time_s / width_s) * width_s
