"""What the history says of budgets: their changes, their windows, and each level over time."""

import sqlite3
from itertools import groupby

from raypower.protocol.ids import LevelName
from raypower.report.fields import Fields
from raypower.report.history.database import HistoryError, loaded
from raypower.report.history.entries import BudgetChange, WindowEntry
from raypower.report.history.retention import DAY_S, LEVEL_SAMPLES, NODE_SAMPLES
from raypower.report.history.sums import Sums
from raypower.report.history.writing import is_node
from raypower.report.wording import J_PER_KWH

# In place of one level's name, this asks for the cluster and every group.
ALL_LEVELS = "levels"

# Wider buckets are taken if narrower ones would make more rows than a spreadsheet handles well.
_MOST_SAMPLES = 100_000
# The last seconds of an active window have been watched, and are not yet written.
_UNWRITTEN_S = 15.0
# The time watched is by the monotonic clock, and a window's ends are by the wall clock.
_ROUNDING_S = 0.1


def changes(connection: sqlite3.Connection, since_s: float, until_s: float) -> list[Fields]:
    query = "SELECT * FROM changes WHERE time_s >= ? AND time_s < ? ORDER BY time_s, rowid"
    found = connection.execute(query, (since_s, until_s))
    return [BudgetChange(*loaded(row))._asdict() for row in found]


def windows(
    connection: sqlite3.Connection, since_s: float, until_s: float, now_s: float
) -> list[Fields]:
    """Those that overlap the range, each as a whole. One cancelled before it began is left out."""
    found = connection.execute("SELECT * FROM windows ORDER BY id, epoch")
    entries = (WindowEntry(*loaded(row)) for row in found)
    every = [_window(list(epochs), now_s) for _, epochs in groupby(entries, lambda e: e.id)]
    begun = [window for window in every if window["from_s"] < until_s]
    overlapping = [
        w for w in begun if w["until_s"] is None or w["until_s"] > max(since_s, w["from_s"])
    ]
    return sorted(overlapping, key=lambda window: window["from_s"])


def _window(epochs: list[WindowEntry], now_s: float) -> Fields:
    terms = epochs[-1]
    end_s = now_s if terms.until_s is None else min(now_s, terms.until_s)
    watched_s = sum(epoch.watched_s for epoch in epochs)
    unwatched_s = end_s - terms.from_s - watched_s
    if unwatched_s < (_UNWRITTEN_S if _status(terms, now_s) == "active" else _ROUNDING_S):
        unwatched_s = 0.0
    unmeasured_s = sum(epoch.unmeasured_s for epoch in epochs)
    measured_s = watched_s - unmeasured_s
    energy_j = sum(epoch.energy_j for epoch in epochs)
    complied_s = min((e.complied_s for e in epochs if e.complied_s is not None), default=None)
    peak_w = max((epoch.peak_w for epoch in epochs if epoch.peak_w is not None), default=None)
    is_measured = peak_w is not None and measured_s > 0
    return {
        "id": terms.id,
        "level": terms.level,
        "simulated": any(epoch.is_simulated for epoch in epochs),
        "status": _status(terms, now_s),
        "limit_w": min(epoch.limit_w for epoch in epochs),
        "wall_limit_w": terms.wall_limit_w,
        "from_s": terms.from_s,
        "until_s": terms.until_s,
        "ramp_s": terms.ramp_s,
        "time_to_comply_s": None if complied_s is None else max(0.0, complied_s - terms.from_s),
        "over_s": sum(epoch.over_s for epoch in epochs) if is_measured else None,
        "not_in_force_s": sum(epoch.pending_s for epoch in epochs) + unwatched_s,
        "unmeasured_s": unmeasured_s,
        "unwatched_s": unwatched_s,
        "mean_w": energy_j / measured_s if is_measured else None,
        "peak_w": peak_w,
        "energy_kwh": energy_j / J_PER_KWH if is_measured else None,
    }


def _status(terms: WindowEntry, now_s: float) -> str:
    if terms.is_cancelled:
        return "cancelled"
    if now_s < terms.from_s:
        return "scheduled"
    return "active" if terms.until_s is None or now_s < terms.until_s else "ended"


def levels(
    connection: sqlite3.Connection, sums: Sums, since_s: float, until_s: float, level: str
) -> list[Fields]:
    """The means of each bucket that overlaps the range. All buckets have one width."""
    named = _named(connection, level)
    table = NODE_SAMPLES if is_node(level) else LEVEL_SAMPLES
    days_s = [day_s for day_s in sums.days_s() if since_s - DAY_S < day_s < until_s]
    oldest_class = max(map(sums.age_class, days_s), default=0)
    span_s = min(until_s - since_s, len(days_s) * DAY_S)
    widths_s = table.widths_s(oldest_class)
    width_s = next((w for w in widths_s if len(named) * span_s / w <= _MOST_SAMPLES), DAY_S)
    query = f"""
        SELECT level, start_s, limit_j / limit_s, caps_j / caps_s, power_j / power_s, peak_w,
            sampled_s, limit_s, sampled_s - power_s
        FROM {table.name} WHERE width_s = ? AND start_s > ? AND start_s < ?
        AND level IN ({",".join(map(str, named))}) ORDER BY start_s, level"""
    names = ("limit_w", "caps_w", "power_w", "peak_w", "sampled_s", "limited_s", "unmeasured_s")
    found = connection.execute(query, (width_s, since_s - width_s, until_s))
    return [
        named[key]
        | {"from_s": start_s, "until_s": start_s + width_s}
        | dict(zip(names, values, strict=True))
        for key, start_s, *values in found
    ]


def _named(connection: sqlite3.Connection, level: str) -> dict[int, Fields]:
    """A node is named by its host, or by the start of its id."""
    named = {}
    for row in connection.execute("SELECT id, name, host, is_simulated FROM levels").fetchall():
        key, name, host, is_simulated = loaded(row)
        if is_node(name):
            is_asked = is_node(level) and (
                name.startswith(level) or LevelName.parse(level)[1] == host
            )
        else:
            is_asked = level in (name, ALL_LEVELS)
        if is_asked:
            named[key] = {"level": name, "host": host, "simulated": bool(is_simulated)}
    if not named and level != ALL_LEVELS:
        raise HistoryError(
            f"the energy history has no level {level!r}; it has those that `raypower budget` "
            "has listed since `raypower up`"
        )
    return named
