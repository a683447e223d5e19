"""Writes the energy history, and keeps what it cannot write yet. No failure here stops control."""

import math
from collections import deque
from pathlib import Path

from raypower.report.history.entries import Batch
from raypower.report.history.store import History, HistoryError

# With a batch every 10 s, this rides out six hours of a full disk.
_MOST_WAITING = 2160
_THIN_EVERY_S = 60.0


class HistoryWriter:
    """For one thread at a time. `warnings` may be read from any."""

    def __init__(self, home: Path) -> None:
        """`home` is the coordinator's own folder, from which the history follows `state_dir`."""
        self._history = History(home)
        self._waiting: deque[Batch] = deque(maxlen=_MOST_WAITING)
        self._trouble: str | None = None
        self._has_dropped = False
        self._thinned_s = -math.inf

    @property
    def folder(self) -> Path:
        return self._history.folder

    @property
    def warnings(self) -> list[str]:
        warnings = list(self._history.warnings)
        if self._trouble:
            warnings.append(f"the energy history is not up to date: {self._trouble}")
        if self._has_dropped:
            warnings.append("the energy history could not be written for hours, and lacks some")
        return warnings

    def saved_meters(self, folder: Path) -> bytes | None:
        try:
            self._history.move_to(folder)
            return self._history.meters()
        except HistoryError as error:
            self._trouble = str(error)
            return None

    def write(self, batch: Batch, folder: Path, wall_s: float) -> None:
        """`folder` is where the coordinator keeps its state now."""
        if self._waiting:
            # Only the latest meters count, and they are large.
            self._waiting[-1].meters = None
        self._has_dropped |= len(self._waiting) == _MOST_WAITING
        self._waiting.append(batch)
        try:
            if folder != self.folder:
                self._history.move_to(folder)
            self._history.write(_joined(self._waiting))
            self._waiting.clear()
            if abs(wall_s - self._thinned_s) >= _THIN_EVERY_S:
                self._thinned_s = wall_s
                self._history.thin(wall_s)
        except HistoryError as error:
            self._trouble = str(error)
        else:
            self._trouble = None


def _joined(batches: deque[Batch]) -> Batch:
    """They go in one transaction, as their uses are only right beside the last one's meters."""
    joined = Batch(meters=batches[-1].meters)
    for batch in batches:
        joined.jobs += batch.jobs
        joined.savings += batch.savings
        joined.uses += batch.uses
        joined.levels += batch.levels
        joined.changes += batch.changes
        joined.windows += batch.windows
    return joined
