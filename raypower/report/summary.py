"""The verdict on a run, from its record."""

import itertools
import math
from typing import Any

import numpy as np

from raypower.report.fields import Fields
from raypower.report.record import Findings, Point, Record

_COLD_POINTS, _BEFORE_POINTS, _AFTER_POINTS = 3, 3, 15
_J_PER_KWH = 3.6e6


def summarise(record: Record, price_per_kwh: float | None = None) -> Fields:
    """As plain values; docs/record.md describes them."""
    last = record.findings[-1] if record.findings else None
    first = first_findings(record)
    changes = _proven(last) or _before_and_after(record.points)
    used_j, tuned_j = _energy_j(record.points)
    energy = changes and changes["energy"]
    saved_kwh = (tuned_j / (1 + energy["change"]) - tuned_j) / _J_PER_KWH if energy else None
    summary = {
        "id": record.header.id,
        "name": record.header.name,
        "simulated": record.header.simulated,
        "mode": last.mode if last else record.header.settings.get("mode", "observe"),
        "outcome": record.end.outcome if record.end else None,
        "gpus": len(record.gpus),
        "steps": record.points[-1].step if record.points else 0,
        "changes": changes,
        "energy_kwh": used_j / _J_PER_KWH if used_j else None,
        "energy_from": ("counters" if last.counters else "power sensors")
        if last and used_j
        else None,
        "saved_kwh": saved_kwh,
        "saved_money": None
        if saved_kwh is None or price_per_kwh is None
        else saved_kwh * price_per_kwh,
        "diagnosis": first.diagnosis if first else None,
        "warnings": last.warnings if last else [],
    }
    return summary | {"verdict": _verdict(summary, bool(record.header.settings.get("prove")))}


def first_findings(record: Record) -> Findings | None:
    """The last diagnosis from before any cap moved, or else the first there is."""
    diagnosed = [findings for findings in record.findings if findings.diagnosis]
    untuned = list(itertools.takewhile(lambda findings: not findings.tuned, diagnosed))
    return untuned[-1] if untuned else next(iter(diagnosed), None)


def _proven(findings: Findings | None) -> Fields | None:
    if not (findings and findings.proof and findings.proof["speed"]):
        return None
    return {key: findings.proof[key] for key in ("speed", "power", "energy", "pairs")} | {
        "proven": True
    }


def _before_and_after(points: list[Point]) -> Fields | None:
    before = list(itertools.takewhile(lambda point: not point.tuned, points))
    # At first the GPUs are cold, and the sensors still show them idle.
    before = before[_COLD_POINTS:][-_BEFORE_POINTS:]
    tuned = [point for point in points if point.tuned]
    after = tuned[len(tuned) // 2 :][-_AFTER_POINTS:]
    if not (before and after):
        return None
    time, power = _medians(after) / _medians(before)
    ratios = {"speed": 1 / time, "power": power, "energy": time * power}
    changes = {k: {"change": float(r - 1)} if math.isfinite(r) else None for k, r in ratios.items()}
    return changes | {"pairs": 0, "proven": False}


def _medians(points: list[Point]) -> Any:
    rows = [(p.step_s, np.array(p.power_w or [None], dtype=float).sum()) for p in points]
    return np.median(rows, axis=0)


def _energy_j(points: list[Point]) -> tuple[float, float]:
    """In all, and under tuned caps. The count starts again with each coordinator."""
    used_j = tuned_j = before_j = 0.0
    for point in points:
        spent_j = point.energy_j - before_j if point.energy_j >= before_j else point.energy_j
        used_j, tuned_j, before_j = (
            used_j + spent_j,
            tuned_j + spent_j * point.tuned,
            point.energy_j,
        )
    return used_j, tuned_j


def _verdict(summary: Fields, proving: bool) -> str:
    label = " (simulated)" if summary["simulated"] else ""
    changes = summary["changes"]
    if changes is None:
        diagnosis = summary["diagnosis"]
        found = diagnosis["summary"] if diagnosis else "Too few steps were seen for a diagnosis."
        return f"No tuned caps to compare{label}. {found}"
    parts = describe_changes(changes)
    if changes["proven"]:
        return f"Over {changes['pairs']} pairs of blocks, with 95% intervals{label}: {parts}."
    remedy = "the run was too short for one" if proving else "set prove=True for one"
    return f"Before against after{label}: {parts}. That is no proof; {remedy}."


def describe_changes(changes: Fields) -> str:
    names = {"speed": "speed", "power": "power", "energy": "energy per step"}
    return ", ".join(
        f"{name} {_change(changes[key])}" for key, name in names.items() if changes[key]
    )


def _change(change: Fields) -> str:
    interval = f" ({change['low']:+.2%} to {change['high']:+.2%})" if "low" in change else ""
    return f"{change['change']:+.{2 if interval else 1}%}{interval}"
