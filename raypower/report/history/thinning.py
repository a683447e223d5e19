"""Deletes old detail, a little at a time, inside the caller's transaction."""

import sqlite3

from raypower.report.history import retention
from raypower.report.history.retention import DAY_S, OLDEST_CLASS

# This takes some tens of milliseconds, and is several times what 10,000 jobs add in a minute.
_ROWS_AT_ONCE = 50_000


def thin(connection: sqlite3.Connection, now_s: float) -> bool:
    """Take one step, and say whether there was one to take.

    A step ages one day at most, so a clock that is wrong for a while costs little detail.
    """
    unswept = "SELECT start_s, age_class FROM days WHERE NOT is_swept LIMIT 1"
    day = connection.execute(unswept).fetchone() or _next_to_age(connection, now_s)
    if day is None:
        return False
    day_s, age_class = day
    is_swept = _sweep(connection, day_s, age_class)
    connection.execute("INSERT OR REPLACE INTO days VALUES (?, ?, ?)", (day_s, age_class, is_swept))
    return True


def _next_to_age(connection: sqlite3.Connection, now_s: float) -> tuple[int, int] | None:
    """The start of a day, and the age class that it is to have."""
    days = connection.execute(
        "SELECT start_s, age_class FROM days WHERE age_class < ? ORDER BY start_s", (OLDEST_CLASS,)
    ).fetchall()
    for day_s, age_class in days:
        due = retention.age_class(day_s, now_s)
        if due > age_class:
            return day_s, due
    if days and _used_bytes(connection) > retention.SIZE_LIMIT_BYTES:
        # The finest detail takes the most room.
        day_s, age_class = min(days, key=lambda day: day[1])
        return day_s, age_class + 1
    return None


def _used_bytes(connection: sqlite3.Connection) -> int:
    """SQLite fills its free pages before it makes the file longer."""
    pages, free_pages, page_bytes = (
        int(connection.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free_pages) * page_bytes


def _sweep(connection: sqlite3.Connection, day_s: int, age_class: int) -> bool:
    """Delete some of the buckets that the day does without. Says whether none is left."""
    rows_left = _ROWS_AT_ONCE
    for table in retention.TABLES:
        for width_s in set(table.widths_s()) - set(table.widths_s(age_class)):
            rows = f"FROM {table.name} WHERE width_s = {width_s} AND start_s BETWEEN {day_s} AND ?"
            last_s = day_s + DAY_S - 1
            beyond = connection.execute(
                f"SELECT start_s {rows} ORDER BY start_s LIMIT 1 OFFSET ?", (last_s, rows_left)
            ).fetchone()
            rows_left -= connection.execute(f"DELETE {rows}", beyond or (last_s,)).rowcount
            if beyond:
                return False
    return True
