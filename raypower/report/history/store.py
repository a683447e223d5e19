"""The history as the coordinator uses it."""

import secrets
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from raypower.report.history import database, moving, thinning, writing
from raypower.report.history.database import FILE, DamageError, HistoryError
from raypower.report.history.entries import Batch, JobEntry

__all__ = ["FILE", "History", "HistoryError"]

T = TypeVar("T")

_WARNINGS_KEPT = 5


class History:
    """Any thread may call it. Its methods raise only `HistoryError`, and then wrote nothing.

    A file that was deleted is started again. So is a damaged one, after it has been set aside.
    `warnings` tells of both. A file from a later release is refused, and left as it is.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.warnings: list[str] = []
        self._lock = threading.Lock()
        self._now_s: float | None = None
        self._has_written = False
        # A new file needs these again, to know whose energy it is given.
        self._running: dict[str, JobEntry] = {}
        # The folders whose histories are to come here, and of which the file has no note yet.
        self._left_behind: list[Path] = []

    def write(self, batch: Batch) -> None:
        """Add all of the batch, in one transaction."""

        def add(connection: sqlite3.Connection) -> None:
            with database.transaction(connection):
                if not connection.execute("SELECT 1 FROM jobs LIMIT 1").fetchone():
                    writing.add(connection, Batch(jobs=list(self._running.values())), None)
                writing.add(connection, batch, self._now_s)

        with self._lock:
            self._use("write", add)
            self._has_written = True
            jobs = self._running | {job.id: job for job in batch.jobs}
            self._running = {key: job for key, job in jobs.items() if job.ended_s is None}

    def meters(self) -> bytes | None:
        """The latest `Batch.meters`."""

        def read(connection: sqlite3.Connection) -> bytes | None:
            row = connection.execute("SELECT content FROM meters").fetchone()
            return bytes(row[0]) if row else None

        with self._lock:
            if not self._has_anything():
                return None
            self._finish_moves()
            return self._use("read", read)

    def thin(self, now_s: float) -> bool:
        """Delete a bounded amount of old detail. Says whether there was any.

        It also finishes a move that failed or was cut short.
        """

        def step(connection: sqlite3.Connection) -> bool:
            with database.transaction(connection):
                return thinning.thin(connection, now_s)

        with self._lock:
            self._now_s = now_s
            if not self._has_anything():
                return False
            has_thinned = self._use("thin", step)
            self._finish_moves()
            return has_thinned

    def move_to(self, folder: Path) -> None:
        """Take the history to another folder, and merge it with any that is there.

        `folder` is in use from now on, even if this raises. `thin` then tries the move again.
        """
        with self._lock:
            if folder != self.folder:
                # A damaged or unreadable source is dealt with, and reported, by the move itself.
                with suppress(HistoryError):
                    if self._has_anything():
                        self._finish_moves()
                self._left_behind = [old for old in self._left_behind if old != folder]
                if _has_file(self.folder):
                    self._left_behind.append(self.folder)
                self.folder = folder
                self._has_written = False
            if self._has_anything():
                self._finish_moves()

    def _has_anything(self) -> bool:
        return bool(self._left_behind) or _has_file(self.folder)

    def _finish_moves(self) -> None:
        def finish(connection: sqlite3.Connection) -> None:
            while self._left_behind:
                moving.announce(connection, self._left_behind[0])
                del self._left_behind[0]
            for path in moving.finish(connection, self.folder):
                self._warn(f"a damaged energy history was not moved; it is kept as {path}")

        self._use("move", finish)

    def _use(self, action: str, work: Callable[[sqlite3.Connection], T]) -> T:
        path = self.folder / FILE

        def attempt() -> T:
            with database.explained(action, path), database.writing(path) as connection:
                return work(connection)

        if self._has_written and not _has_file(self.folder):
            self._warn(f"the energy history in {path} was deleted; a new one was started")
        try:
            return attempt()
        except DamageError as error:
            with database.explained("set aside", path):
                kept = _set_aside(path)
            self._warn(f"{error}; it is kept as {kept.name}, and a new one was started")
            return attempt()

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings = [*self.warnings, text][-_WARNINGS_KEPT:]


def _has_file(folder: Path) -> bool:
    """True also if that cannot be told, so that the attempt to open it reports the cause."""
    try:
        return (folder / FILE).exists()
    except (OSError, ValueError):
        return True


def _set_aside(path: Path) -> Path:
    kept = path.rename(path.with_name(database.DAMAGED_FILE.format(secrets.token_hex(8))))
    with suppress(FileNotFoundError):
        Path(f"{path}{database.JOURNAL_SUFFIX}").rename(f"{kept}{database.JOURNAL_SUFFIX}")
    return kept
