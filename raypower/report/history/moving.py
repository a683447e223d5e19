"""Moves one folder's history into another's, so that a kill at any moment loses or doubles nothing.

1. The target notes the arrival. From here on, whoever opens the target can finish the move.
2. The source is renamed, so that nothing more is written to it.
3. One transaction adds its rows to the target, and notes that it did.
4. The source is deleted, and then the note.
"""

import secrets
import sqlite3
from pathlib import Path

from raypower.report.history import database, retention, schema
from raypower.report.history.database import DAMAGED_FILE, FILE, transaction


def announce(connection: sqlite3.Connection, source: Path) -> None:
    """Note that the history in the folder `source` is to come here."""
    with transaction(connection):
        note = database.stored((secrets.token_hex(8), str(source.absolute())))
        connection.execute("INSERT INTO arrivals VALUES (?, ?, 1, 0)", note)


def finish(connection: sqlite3.Connection, target: Path) -> list[Path]:
    """Finish every move to the folder `target`. Returns the sources that are left, as damaged."""
    damaged = []
    while note := connection.execute("SELECT * FROM arrivals ORDER BY rowid LIMIT 1").fetchone():
        token, folder, is_newer, is_merged = database.loaded(note)
        source = Path(folder, FILE)
        sealed = Path(folder, f"history-moving-{token}.sqlite")
        is_waiting = not is_merged and not sealed.exists() and source.exists()
        if is_waiting and not source.samefile(target / FILE):
            try:
                _roll_back_journal(source)
            except database.LaterFormatError:
                _forget(connection, token)
                raise
            source.rename(sealed)
        if not is_merged and sealed.exists():
            if database.is_whole(sealed):
                _merge(connection, sealed, token, is_newer)
            else:
                damaged.append(sealed.rename(Path(folder, DAMAGED_FILE.format(token))))
        sealed.unlink(missing_ok=True)
        _forget(connection, token)
    return damaged


def _forget(connection: sqlite3.Connection, token: str) -> None:
    with transaction(connection):
        connection.execute("DELETE FROM arrivals WHERE token = ?", (token,))


def _roll_back_journal(path: Path) -> None:
    """To open a file undoes a write that was cut short. It also refuses a later release's file."""
    try:
        with database.explained("read", path), database.reading(path):
            return
    except database.DamageError:
        # It is set aside once it has been renamed.
        return


def _merge(connection: sqlite3.Connection, source: Path, token: str, is_newer: bool) -> None:
    # A file whose first write was cut short has no tables yet.
    with database.writing(source):
        connection.execute("ATTACH ? AS source", (database.uri(source),))
    with transaction(connection):
        on_conflict = "REPLACE" if is_newer else "IGNORE"
        only_new = "true" if is_newer else "id NOT IN (SELECT id FROM main.jobs)"
        connection.execute(schema.add_jobs(f"SELECT * FROM source.jobs WHERE {only_new}"))
        for name in ("savings", "changes", "windows", "meters"):
            connection.execute(f"INSERT OR {on_conflict} INTO {name} SELECT * FROM source.{name}")
        _merge_uses(connection)
        _merge_samples(connection)
        # A day that both have is as coarse as the coarser of the two.
        connection.execute(
            """INSERT INTO days SELECT * FROM source.days WHERE true ON CONFLICT (start_s)
            DO UPDATE SET age_class = max(age_class, excluded.age_class), is_swept = 0"""
        )
        # What was on its way to the source now comes here.
        connection.execute(
            """INSERT OR IGNORE INTO arrivals
            SELECT token, folder, is_newer AND ?, is_merged FROM source.arrivals""",
            (is_newer,),
        )
        connection.execute("UPDATE arrivals SET is_merged = 1 WHERE token = ?", (token,))
    connection.execute("DETACH source")


def _merge_uses(connection: sqlite3.Connection) -> None:
    joined = _match_ids(connection, "accounts", ("user", "group_name", "is_simulated"))
    totals = connection.execute(f"SELECT theirs.energy_j, ours.id FROM {joined}").fetchall()
    connection.executemany("UPDATE accounts SET energy_j = energy_j + ? WHERE id = ?", totals)
    amounts = ", ".join(f"bucket.{name}" for name in schema.USE_AMOUNTS)
    rows = f"""
        SELECT width_s, start_s, ours.id, first_s, last_s, {amounts}
        FROM source.uses AS bucket CROSS JOIN {joined} WHERE theirs.id = bucket.account"""
    connection.execute(schema.add_uses(retention.USES, rows))
    connection.execute(schema.add_uses(retention.TOTALS, "SELECT * FROM source.totals WHERE true"))


def _merge_samples(connection: sqlite3.Connection) -> None:
    joined = _match_ids(connection, "levels", ("name", "host", "is_simulated"))
    for table in (retention.LEVEL_SAMPLES, retention.NODE_SAMPLES):
        rows = f"""
            SELECT width_s, start_s, ours.id, peak_w, {", ".join(schema.SAMPLE_AMOUNTS)}
            FROM source.{table.name} AS bucket CROSS JOIN {joined} WHERE theirs.id = bucket.level"""
        connection.execute(schema.add_samples(table, rows))


def _match_ids(connection: sqlite3.Connection, table: str, key: tuple[str, ...]) -> str:
    """Give each of the source's rows a row here. Returns the join of `theirs` with `ours`."""
    columns = ", ".join(key)
    is_same = " AND ".join(f"ours.{name} IS theirs.{name}" for name in key)
    connection.execute(
        f"""INSERT INTO main.{table} ({columns}) SELECT {columns} FROM source.{table} AS theirs
        WHERE NOT EXISTS (SELECT 1 FROM main.{table} AS ours WHERE {is_same})"""
    )
    return f"source.{table} AS theirs CROSS JOIN main.{table} AS ours ON {is_same}"
