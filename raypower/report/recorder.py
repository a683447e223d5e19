"""Turns a job's steps into the lines of its run record. docs/record.md has the format."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from raypower.arrays import Floats
from raypower.measure.layout import Layout
from raypower.measure.sample import Sample
from raypower.measure.window import StepWindow, WindowSummary

_SAMPLE_S = 2.0
_SAMPLE_S_PER_GPU = 0.01
_OVERDUE_SAMPLES = 3
_FINDINGS_EVERY = 2
_PROFILED_GPUS = 16
_MOST_WAITING_BYTES = 1 << 23


class Recorder:
    """Keeps lines until they are known to be taken. If nobody takes them, the oldest are lost.

    `to_unix_s` turns the times that it is given into the ones that it writes.
    """

    def __init__(self, to_unix_s: Callable[[float], float] | None = None) -> None:
        self._to_unix_s = to_unix_s or (lambda _: time.time())
        self._lines: deque[tuple[int, bytes]] = deque()
        self._number = self._bytes = self._samples = 0
        self._steps_s: list[float] = []
        self._due_s = 0.0
        self._energy_j = 0.0
        self._overdue_s = 0.0
        self._findings_at = 1
        self._gpus: Sequence[object] = ()
        self._layout: Layout | None = None
        self._was_tuned = False
        self._since_s: float | None = None

    def add_energy(self, energy_j: float) -> None:
        self._energy_j += energy_j

    def see(
        self, sample: Sample, window: StepWindow, baseline_w: Floats | None, now_s: float
    ) -> None:
        self._steps_s.append(sample.step_s)
        summary = window.summary() if now_s >= self._due_s else None
        if summary is None:
            del self._steps_s[:-10_000]
            return
        self._due_s = now_s + _period_s(len(summary.lead_s))
        step_s = float(np.median(self._steps_s))
        self._steps_s = []
        self._add_sample(sample, step_s, summary, baseline_w, now_s)

    def is_overdue(self, now_s: float) -> bool:
        """Whether it is time for `see_sensors`, as no step has come for a while."""
        return now_s >= self._overdue_s

    def see_sensors(self, sample: Sample, baseline_w: Floats | None, now_s: float) -> None:
        """Record a sample's caps and sensors, with no step time."""
        self._add_sample(sample, None, None, baseline_w, now_s)

    def _add_sample(
        self,
        sample: Sample,
        step_s: float | None,
        summary: WindowSummary | None,
        baseline_w: Floats | None,
        now_s: float,
    ) -> None:
        cap_w = np.asarray(sample.cap_w, dtype=float)
        self._overdue_s = now_s + _OVERDUE_SAMPLES * _period_s(len(cap_w))
        tuned = baseline_w is not None and bool((np.abs(cap_w - baseline_w) >= 1).any())
        self._was_tuned |= tuned
        self._samples += 1
        lead_s = summary.lead_s if summary and summary.has_marks else None
        hybrid = {"busy_s": _listed(summary.busy.busy_s, 5)} if summary and summary.busy else {}
        self._add(
            "sample",
            now_s,
            step=sample.step,
            step_s=step_s,
            tuned=tuned,
            energy_j=round(self._energy_j),
            cap_w=_listed(cap_w, 0),
            power_w=_listed(sample.power_w, 0),
            clock_mhz=_listed(sample.clock_mhz, 0),
            temp_c=_listed(sample.temp_c, 1),
            lead_s=_listed(lead_s, 5),
            **hybrid,
        )

    def note_change(self, step: int, reason: str, caps_w: Floats | None, now_s: float) -> None:
        self._add("change", now_s, step=step, reason=reason, caps_w=_listed(caps_w, 0))

    def wants_findings(self) -> bool:
        return self._samples >= self._findings_at

    def note_findings(
        self,
        gpus: Sequence[tuple[str | None, str, str]],
        summary: WindowSummary | None,
        budgets: list[dict[str, Any]],
        findings: dict[str, Any],
        now_s: float,
    ) -> None:
        """`gpus` has the id, node and host of each rank."""
        self._findings_at = self._samples + max(_FINDINGS_EVERY, min(self._samples // 10, 30))
        layout = summary.busy.layout if summary and summary.busy else None
        # A job that loses its busy times keeps its stages on record, for the samples so far.
        if gpus != self._gpus or (layout and layout != self._layout):
            self._gpus = gpus
            self._layout = layout
            self._add("gpus", now_s, gpus=_places(gpus, layout))
        if self._since_s is None:
            self._since_s = self._to_unix_s(now_s)
        self._add(
            "findings",
            now_s,
            since_s=self._since_s,
            tuned=self._was_tuned,
            budgets=[
                {k: b[k] for k in ("level", "name", "limit_w", "caps_w", "power_w")}
                for b in budgets
            ],
            leads_s=_profiles(summary) if summary and summary.has_marks else [],
            **findings,
        )

    def take(self, received: int) -> tuple[list[bytes], int]:
        """The lines after number `received`, and the number of the last."""
        while self._lines and self._lines[0][0] <= received:
            self._bytes -= len(self._lines.popleft()[1])
        return [line for _, line in self._lines], self._number

    def _add(self, kind: str, now_s: float, **fields: Any) -> None:
        line = msgspec.json.encode(
            {"kind": kind, "time_s": round(self._to_unix_s(now_s), 2), **fields}
        )
        self._number = self._number + 1
        self._bytes = self._bytes + len(line)
        self._lines.append((self._number, line))
        while self._bytes > _MOST_WAITING_BYTES:
            self._bytes -= len(self._lines.popleft()[1])


def _period_s(gpus: int) -> float:
    return max(_SAMPLE_S, _SAMPLE_S_PER_GPU * gpus)


def _places(
    gpus: Sequence[tuple[str | None, str, str]], layout: Layout | None
) -> list[dict[str, object]]:
    places: list[dict[str, object]] = [
        {"id": name, "node": node, "host": host} for name, node, host in gpus
    ]
    if layout:
        for place, stage, group in zip(places, layout.stages, layout.groups, strict=True):
            place.update(stage=stage, group=group)
    return places


def _profiles(summary: WindowSummary) -> list[tuple[int, list[float] | None]]:
    """The leads at each mark of the straggler, the leader, and a fair spread of those between."""
    count = len(summary.lead_s)
    picks = np.linspace(0, count - 1, min(count, _PROFILED_GPUS)).round().astype(int)
    ahead_s = summary.marks_s.max(axis=0) - summary.marks_s
    return [(int(rank), _listed(ahead_s[rank], 5)) for rank in np.argsort(summary.lead_s)[picks]]


def _listed(values: ArrayLike | None, digits: int) -> list[float] | None:
    """NaN becomes null."""
    return (
        None if values is None else list(np.round(np.asarray(values, dtype=float), digits).tolist())
    )
