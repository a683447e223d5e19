"""Writes the energy history, and keeps what it cannot write yet. No failure here stops control."""

import math
from pathlib import Path

from raypower.report.history.entries import Batch, Use
from raypower.report.history.store import History, HistoryError

# What waits is kept by the quarter of an hour. For 10,000 GPUs, these are a day of uses.
_WAITING_SPAN_S = 900.0
_MOST_WAITING = 100_000
_THIN_EVERY_S = 60.0


class HistoryWriter:
    """For one thread at a time. `warnings` may be read from any."""

    def __init__(self, home: Path) -> None:
        """`home` is the coordinator's own folder, from which the history follows `state_dir`."""
        self._history = History(home)
        self._waiting = Batch()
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
        self._waiting = _joined(self._waiting, batch)
        try:
            if folder != self.folder:
                self._history.move_to(folder)
            self._history.write(self._waiting)
            self._waiting = Batch()
            if abs(wall_s - self._thinned_s) >= _THIN_EVERY_S:
                self._thinned_s = wall_s
                self._history.thin(wall_s)
        except Exception as error:
            # A damaged file can give any error, by holding a value of the wrong type.
            self._trouble = str(error)
            self._shrink()
        else:
            self._trouble = None

    def _shrink(self) -> None:
        waiting = self._waiting
        uses = _merged(waiting.uses)
        self._has_dropped |= max(len(uses), len(waiting.levels)) > _MOST_WAITING
        waiting.uses = uses[-_MOST_WAITING:]
        waiting.levels = waiting.levels[-_MOST_WAITING:]
        waiting.changes = waiting.changes[-_MOST_WAITING:]
        waiting.jobs = list({job.id: job for job in waiting.jobs}.values())[-_MOST_WAITING:]
        waiting.savings = list({s.job_id: s for s in waiting.savings}.values())[-_MOST_WAITING:]
        waiting.windows = list({window.id: window for window in waiting.windows}.values())


def _joined(earlier: Batch, later: Batch) -> Batch:
    """They go in one transaction, as their uses are only right beside the later one's meters."""
    return Batch(
        jobs=earlier.jobs + later.jobs,
        savings=earlier.savings + later.savings,
        uses=earlier.uses + later.uses,
        levels=earlier.levels + later.levels,
        changes=earlier.changes + later.changes,
        windows=earlier.windows + later.windows,
        meters=later.meters,
    )


def _merged(uses: list[Use]) -> list[Use]:
    merged: dict[tuple[object, ...], Use] = {}
    for use in uses:
        spans = (use.start_s // _WAITING_SPAN_S, use.end_s // _WAITING_SPAN_S)
        key = (use.user, use.group, use.is_simulated, spans)
        other = merged.get(key)
        if other is None:
            merged[key] = use
            continue
        merged[key] = other._replace(
            start_s=min(other.start_s, use.start_s),
            end_s=max(other.end_s, use.end_s),
            gpu_s=other.gpu_s + use.gpu_s,
            energy_j=other.energy_j + use.energy_j,
            estimated_j=other.estimated_j + use.estimated_j,
            unread_gpu_s=other.unread_gpu_s + use.unread_gpu_s,
        )
    return list(merged.values())
