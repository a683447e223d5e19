"""Adds a batch to the tables, inside the caller's transaction."""

import math
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raypower.protocol.ids import LevelName
from raypower.report.history import retention, schema
from raypower.report.history.buckets import Pieces, cut_into_days
from raypower.report.history.database import stored
from raypower.report.history.entries import Batch, JobEntry, LevelSample, Use
from raypower.report.history.retention import QUARTER_S, Table

# A gap of days makes millions of rows. Only this many are Python objects at once.
_ROWS_AT_ONCE = 20_000


def add(connection: sqlite3.Connection, batch: Batch, now_s: float | None) -> None:
    """A day that is new to the file gets only the detail that is due at `now_s`, if given."""
    connection.executemany(schema.add_jobs(_values(len(JobEntry._fields))), map(stored, batch.jobs))
    _replace(connection, "savings", batch.savings)
    _replace(connection, "changes", batch.changes)
    _replace(connection, "windows", batch.windows)
    _add_uses(connection, [_finite(use) for use in batch.uses], now_s)
    nodes = [sample for sample in batch.levels if is_node(sample.level)]
    others = [sample for sample in batch.levels if not is_node(sample.level)]
    _add_samples(connection, retention.NODE_SAMPLES, nodes, now_s)
    _add_samples(connection, retention.LEVEL_SAMPLES, others, now_s)
    if batch.meters is not None:
        connection.execute("INSERT OR REPLACE INTO meters VALUES (1, ?)", (batch.meters,))
    connection.execute("UPDATE arrivals SET is_newer = 0")


def is_node(level: str) -> bool:
    kind, _ = LevelName.parse(level)
    return kind == "node"


def _replace(connection: sqlite3.Connection, table: str, entries: Sequence[Sequence[Any]]) -> None:
    if entries:
        statement = f"INSERT OR REPLACE INTO {table} {_values(len(entries[0]))}"
        connection.executemany(statement, map(stored, entries))


def _finite(use: Use) -> Use:
    """One NaN would spoil every sum that it enters, for good. Its time counts as unread."""
    if math.isfinite(use.gpu_s + use.energy_j + use.estimated_j + use.unread_gpu_s):
        return use
    gpu_s = use.gpu_s if math.isfinite(use.gpu_s) else 0.0
    return use._replace(gpu_s=gpu_s, energy_j=0.0, estimated_j=0.0, unread_gpu_s=gpu_s)


def _add_uses(connection: sqlite3.Connection, uses: list[Use], now_s: float | None) -> None:
    if not uses:
        return
    keys = [(use.user, use.group, use.is_simulated) for use in uses]
    accounts = _ids(connection, "accounts", ("user", "group_name", "is_simulated"), keys)
    connection.executemany(
        "UPDATE accounts SET energy_j = energy_j + ? WHERE id = ?",
        zip((use.energy_j for use in uses), accounts.tolist(), strict=True),
    )
    amounts = np.array([[getattr(use, name) for name in schema.USE_AMOUNTS] for use in uses])
    days = cut_into_days([(use.start_s, use.end_s) for use in uses])
    for width_s, pieces in _at_each_width(connection, retention.USES, days, now_s):
        _add_pieces(connection, retention.USES, width_s, pieces, accounts, amounts)
    is_simulated = np.array([use.is_simulated for use in uses], dtype=np.int64)
    _add_pieces(connection, retention.TOTALS, QUARTER_S, days.cut(QUARTER_S), is_simulated, amounts)


def _add_pieces(
    connection: sqlite3.Connection,
    table: Table,
    width_s: int,
    pieces: Pieces,
    accounts: NDArray[np.int64],
    amounts: NDArray[Any],
) -> None:
    """`accounts` and `amounts` are by span. The pieces of one row are added up first."""
    pieces = pieces.select(np.lexsort((accounts[pieces.span], pieces.bucket_s)))
    account = accounts[pieces.span]
    is_new_row = (np.diff(pieces.bucket_s) != 0) | (np.diff(account) != 0)
    firsts = np.flatnonzero(np.append(True, is_new_row))
    columns = [
        np.full(len(firsts), width_s),
        pieces.bucket_s[firsts],
        account[firsts],
        np.minimum.reduceat(pieces.start_s - pieces.bucket_s, firsts),
        np.maximum.reduceat(pieces.end_s - pieces.bucket_s, firsts),
        *np.add.reduceat(amounts[pieces.span] * pieces.share[:, None], firsts).T,
    ]
    connection.executemany(schema.add_uses(table, _values(len(columns))), _rows(columns))


def _add_samples(
    connection: sqlite3.Connection, table: Table, samples: list[LevelSample], now_s: float | None
) -> None:
    if not samples:
        return
    keys = [(sample.level, sample.host, sample.is_simulated) for sample in samples]
    levels = _ids(connection, "levels", ("name", "host", "is_simulated"), keys)
    # None becomes NaN here, which SQLite stores as NULL.
    watts = np.array([(s.limit_w, s.caps_w, s.power_w) for s in samples], dtype=float)
    watts[~np.isfinite(watts)] = np.nan
    days = cut_into_days([(sample.start_s, sample.end_s) for sample in samples])
    for width_s, unsorted in _at_each_width(connection, table, days, now_s):
        pieces = unsorted.select(np.lexsort((levels[unsorted.span], unsorted.bucket_s)))
        sampled_s = pieces.end_s - pieces.start_s
        limit_w, caps_w, power_w = watts[pieces.span].T
        columns = [np.full(len(sampled_s), width_s), pieces.bucket_s, levels[pieces.span]]
        columns += [power_w, sampled_s]
        for quantity_w in (limit_w, caps_w, power_w):
            columns += [np.nan_to_num(quantity_w) * sampled_s, ~np.isnan(quantity_w) * sampled_s]
        connection.executemany(schema.add_samples(table, _values(len(columns))), _rows(columns))


def _at_each_width(
    connection: sqlite3.Connection, table: Table, days: Pieces, now_s: float | None
) -> Iterator[tuple[int, Pieces]]:
    """Cut the pieces to each width of bucket that their days still have."""
    widths_s = {
        day_s: table.widths_s(_age_class(connection, day_s, now_s))
        for day_s in np.unique(days.bucket_s).tolist()
    }
    for width_s in table.widths_s():
        having = [day_s for day_s, kept_s in widths_s.items() if width_s in kept_s]
        if having:
            yield width_s, days.select(np.isin(days.bucket_s, having)).cut(width_s)


def _age_class(connection: sqlite3.Connection, day_s: int, now_s: float | None) -> int:
    due = 0 if now_s is None else retention.age_class(day_s, now_s)
    connection.execute("INSERT OR IGNORE INTO days VALUES (?, ?, 1)", (day_s, due))
    found = connection.execute("SELECT age_class FROM days WHERE start_s = ?", (day_s,))
    return int(found.fetchone()[0])


def _ids(
    connection: sqlite3.Connection,
    table: str,
    columns: tuple[str, ...],
    keys: Sequence[tuple[Any, ...]],
) -> NDArray[np.int64]:
    """The id of the row that has each key. Missing rows are added."""
    find = f"SELECT id FROM {table} WHERE {' AND '.join(f'{name} IS ?' for name in columns)}"
    insert = f"INSERT INTO {table} ({', '.join(columns)}) {_values(len(columns))}"
    ids = {}
    for key in dict.fromkeys(keys):
        values = stored(key)
        found = connection.execute(find, values).fetchone()
        ids[key] = found[0] if found else connection.execute(insert, values).lastrowid
    return np.array([ids[key] for key in keys], dtype=np.int64)


def _values(count: int) -> str:
    return f"VALUES ({', '.join('?' * count)})"


def _rows(columns: Sequence[NDArray[Any]]) -> Iterator[tuple[Any, ...]]:
    for first in range(0, len(columns[0]), _ROWS_AT_ONCE):
        chunk = [column[first : first + _ROWS_AT_ONCE].tolist() for column in columns]
        yield from zip(*chunk, strict=True)
