"""Opening the history's file, and saying what is wrong with one.

Every use opens the file anew, so it is no harm if the file was deleted or replaced in between.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from raypower.report.history import schema

FILE = "history.sqlite"
JOURNAL_SUFFIX = "-journal"
# The name under which a damaged file is kept. A random token takes the place of the braces.
DAMAGED_FILE = "history-damaged-{}.sqlite"

# A write and a query wait for each other. A query of a large cluster's year takes some seconds.
_BUSY_TIMEOUT_S = 20.0


class HistoryError(Exception):
    """The history cannot be read or written. The text is for a user."""


class DamageError(HistoryError):
    """The file is not a whole history."""


class LaterFormatError(HistoryError):
    """The file is from a later release."""


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn the errors of SQLite and of the file system into `HistoryError`."""
    try:
        yield
    except (sqlite3.Error, OSError, ValueError, OverflowError) as error:
        # Python has subclasses for every other failure, and no error codes before 3.11.
        if type(error) is sqlite3.DatabaseError:
            raise _damaged(path, str(error)) from None
        raise HistoryError(f"cannot {action} the energy history in {path}: {error}") from None


@contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection to the file, which is created if it is missing."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # To open and close a file that exists would drop the locks of this process's queries.
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    with closing(_connect(path)) as connection:
        if not _has_tables(connection, path):
            _create_tables(connection)
        yield connection


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection that cannot write, and sees one moment. A missing file reads as an empty one."""
    if path.exists():
        # SQLite's `mode=ro` would refuse a file whose writer was killed in a transaction.
        with closing(_connect(path)) as connection:
            connection.execute("PRAGMA query_only = ON")
            connection.execute("BEGIN")
            if _has_tables(connection, path):
                yield connection
                return
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        _create_tables(connection)
        yield connection


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def is_whole(path: Path) -> bool:
    """Reads all of the file."""
    try:
        with explained("read", path), reading(path) as connection:
            return bool(connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))
    except DamageError:
        return False


def stored(values: Iterable[Any]) -> tuple[Any, ...]:
    """SQLite's text cannot hold a NUL or a lone surrogate, so an odd name is stored as bytes."""
    return tuple(
        value.encode(errors="surrogatepass")
        if isinstance(value, str) and not value.isprintable()
        else value
        for value in values
    )


def loaded(row: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inverse of `stored`."""
    if bytes not in map(type, row):
        return row
    return tuple(
        value.decode(errors="surrogatepass") if isinstance(value, bytes) else value for value in row
    )


def uri(path: Path) -> str:
    """With this name, SQLite does not create the file."""
    return f"{path.absolute().as_uri()}?mode=rw"


def _connect(path: Path) -> sqlite3.Connection:
    """It has the default rollback journal, as a write-ahead log fails on a network volume."""
    return sqlite3.connect(uri(path), uri=True, timeout=_BUSY_TIMEOUT_S, isolation_level=None)


def _has_tables(connection: sqlite3.Connection, path: Path) -> bool:
    """False for a new file. Raises `HistoryError` for one that this release cannot use."""
    [version] = connection.execute("PRAGMA user_version").fetchone()
    if version > schema.FORMAT:
        raise LaterFormatError(
            f"the energy history in {path} is from a later release of raypower; install that one"
        )
    names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if version == 0 and not names:
        return False
    if version != schema.FORMAT or not names >= schema.TABLES.keys():
        raise _damaged(path, "its tables are not those of a history")
    return True


def _create_tables(connection: sqlite3.Connection) -> None:
    with transaction(connection):
        for name, columns in schema.TABLES.items():
            connection.execute(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
        connection.execute(f"PRAGMA user_version = {schema.FORMAT}")


def _damaged(path: Path, cause: str) -> DamageError:
    return DamageError(f"the energy history in {path} is damaged ({cause})")
