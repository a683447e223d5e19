"""Answers `raypower energy` from the history's file."""

import math
import sqlite3
import time
from pathlib import Path

from raypower.report.fields import Fields
from raypower.report.history import budgets, database, rows
from raypower.report.history.database import FILE, DamageError, HistoryError
from raypower.report.history.local_days import UtcOffsets
from raypower.report.history.retention import MINUTE_S
from raypower.report.history.sums import Sums

BY = ("job", "team", "group", "day")


def energy(
    folder: Path,
    since_s: float | None,
    until_s: float | None,
    by: str,
    utc_offsets: UtcOffsets = (),
    level: str | None = None,
) -> Fields:
    """Plain JSON values, which docs/energy.md describes. It raises only `HistoryError`.

    `level` asks for that level over time too. A missing file gives an empty result.
    """
    if by not in BY:
        raise HistoryError(f"energy can be given by {', '.join(BY)}, and not by {by!r}")
    start_s = -math.inf if since_s is None else since_s
    end_s = math.inf if until_s is None else until_s
    if not start_s < end_s:
        raise HistoryError("the range is empty: `since` must be before `until`")
    path = folder / FILE
    try:
        with database.explained("read", path), database.reading(path) as connection:
            sums = Sums(connection)
            known_since_s, known_until_s = sums.extent_s()
            first_s = min(max(start_s, known_since_s), known_until_s)
            last_s = max(min(end_s, known_until_s), first_s)
            accounts = rows.Accounts(connection, sums.by_account(first_s, last_s))
            if by == "day":
                found = rows.by_day(sums, first_s, last_s, utc_offsets)
            else:
                found = accounts.rows(by)
            return {
                "since_s": since_s,
                "until_s": until_s,
                "by": by,
                "recorded_since_s": sums.earliest_s(),
                "resolution_s": _resolution_s(sums, first_s, last_s),
                **_real_apart_from_simulated(accounts, found),
                "windows": budgets.windows(connection, start_s, end_s, time.time()),
                "changes": budgets.changes(connection, start_s, end_s),
                "levels": budgets.levels(connection, sums, first_s, last_s, level) if level else [],
                "warnings": _warnings(connection, folder),
            }
    except DamageError as error:
        raise HistoryError(f"{error}; move it away, and a new one is started") from None


def _warnings(connection: sqlite3.Connection, folder: Path) -> list[str]:
    """These outlast the coordinator that met their cause."""
    damaged = sorted(folder.glob(database.DAMAGED_FILE.format("*")))
    warnings = [f"what is in {path} is not counted, as that file is damaged" for path in damaged]
    if connection.execute("SELECT 1 FROM arrivals WHERE NOT is_merged").fetchone():
        warnings.append("a part of the history is still in its former folder, and is not counted")
    return warnings


def _resolution_s(sums: Sums, since_s: float, until_s: float) -> int:
    """The wider of the buckets at the ends of the range. What lies between those is exact."""
    first_s, last_s = sums.extent_s()
    cut_s = [sums.finest_s(end_s) for end_s in (since_s, until_s) if first_s < end_s < last_s]
    return max(cut_s, default=MINUTE_S)


def _real_apart_from_simulated(accounts: rows.Accounts, found: list[Fields]) -> Fields:
    """The total and `rows` are of real GPUs, unless the range has only simulated ones."""
    is_simulated = accounts.are_all_simulated
    return {
        "simulated": is_simulated,
        **accounts.total(is_simulated),
        "rows": [row for row in found if row["simulated"] == is_simulated],
        "simulated_rows": [row for row in found if row["simulated"] != is_simulated],
    }
