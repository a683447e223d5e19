"""The verdict on a run, from its record."""

import itertools
import math
from typing import Any

import numpy as np

from raypower.measure.kinds import Kind
from raypower.report.fields import Fields
from raypower.report.record import Findings, Point, Record

_COLD_POINTS = 3
_MOST_POINTS = 30
_J_PER_KWH = 3.6e6


def summarise(record: Record, price_per_kwh: float | None = None) -> Fields:
    """As plain values; docs/record.md describes them."""
    last = record.findings[-1] if record.findings else None
    first = first_findings(record)
    changes = _proven(last) or _before_and_after(record.points)
    used_j, tuned_j = _energy_j(record.points)
    energy = changes and changes["energy"]
    share = 1 + energy["change"] if energy else None
    saved_kwh = (tuned_j / share - tuned_j) / _J_PER_KWH if share else None
    summary = {
        "id": record.header.id,
        "name": record.header.name,
        "simulated": record.header.simulated,
        "mode": last.mode if last else record.header.settings.get("mode", "observe"),
        "outcome": record.end.outcome if record.end else None,
        "control": last.control if last else None,
        "control_reason": last.control_reason if last else None,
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
    verdict = _verdict(summary, bool(record.header.settings.get("prove")))
    verdict += _describe_control(summary)
    if record.end is None:
        verdict += " The record has no end, so the job is still running or was cut off."
    return summary | {"verdict": verdict}


def first_findings(record: Record) -> Findings | None:
    """The last diagnosis from before any cap moved, or else the first there is.

    If that has no heavy stage and the latest has, the latest is given: no cap makes a stage heavy.
    """
    diagnosed = [findings for findings in record.findings if findings.diagnosis]
    untuned = list(itertools.takewhile(lambda findings: not findings.tuned, diagnosed))
    first = untuned[-1] if untuned else next(iter(diagnosed), None)
    if first and _names_heavy_stage(diagnosed[-1]) and not _names_heavy_stage(first):
        return diagnosed[-1]
    return first


def _names_heavy_stage(findings: Findings) -> bool:
    return (findings.diagnosis or {}).get("heavy_stage") is not None


def _proven(findings: Findings | None) -> Fields | None:
    if not (findings and findings.proof and findings.proof["speed"]):
        return None
    return {key: findings.proof[key] for key in ("speed", "power", "energy", "pairs")} | {
        "proven": True
    }


def _before_and_after(points: list[Point]) -> Fields | None:
    points = [point for point in points if point.step_s is not None]
    before = list(itertools.takewhile(lambda point: not point.tuned, points))
    # At first the GPUs are cold, and the sensors still show them idle.
    before = before[max(_COLD_POINTS, len(before) // 3) :][-_MOST_POINTS:]
    tuned = [point for point in points if point.tuned]
    after = tuned[len(tuned) // 2 :][-_MOST_POINTS:]
    if not (before and after):
        return None
    time, power = _medians(after) / _medians(before)
    if math.isnan(time):
        return None
    ratios = {"speed": 1 / time, "power": power, "energy": time * power}
    changes = {k: {"change": float(r - 1)} if math.isfinite(r) else None for k, r in ratios.items()}
    return changes | {"pairs": 0, "proven": False}


def _medians(points: list[Point]) -> Any:
    rows = [(p.step_s, np.array(p.power_w or [None], dtype=float).sum()) for p in points]
    medians = np.median(np.array(rows, dtype=float), axis=0)
    # No step takes no time, and no GPU draws nothing.
    return np.where(medians > 0, medians, np.nan)


def _energy_j(points: list[Point]) -> tuple[float, float]:
    """In all, and under tuned caps. The count starts again with each coordinator."""
    used_j = tuned_j = before_j = 0.0
    for point in points:
        spent_j = point.energy_j - before_j if point.energy_j >= before_j else point.energy_j
        used_j = used_j + spent_j
        tuned_j = tuned_j + spent_j * point.tuned
        before_j = point.energy_j
    return used_j, tuned_j


def _verdict(summary: Fields, proving: bool) -> str:
    label = " (simulated)" if summary["simulated"] else ""
    changes = summary["changes"]
    if changes is None:
        return f"{_describe_run(summary)}{label}.{_describe_finding(summary)}"
    parts = describe_changes(changes)
    if changes["proven"]:
        return f"Over {changes['pairs']} pairs of blocks, with 95% intervals{label}: {parts}."
    remedy = "the run was too short for one" if proving else "set prove=True for one"
    return f"Before against after{label}: {parts}. That is no proof; {remedy}."


def _describe_run(summary: Fields) -> str:
    steps = f"{summary['steps']:,} steps" if summary["steps"] else "no steps"
    gpus = "1 GPU" if summary["gpus"] == 1 else f"{summary['gpus']:,} GPUs"
    used_kwh = summary["energy_kwh"]
    energy = f", which used {describe_energy(used_kwh)}" if used_kwh else ""
    if summary["mode"] == "observe" or not summary["steps"]:
        return f"Observed {steps} on {gpus}{energy}"
    return f"Saw {steps} on {gpus}{energy}, and no move of the caps that could be measured"


def describe_energy(energy_kwh: float) -> str:
    return f"{energy_kwh:,.2f} kWh" if abs(energy_kwh) >= 1 else f"{energy_kwh * 1e3:.1f} Wh"


def _describe_finding(summary: Fields) -> str:
    if summary["diagnosis"]:
        return f" {summary['diagnosis']['summary']}"
    # With no steps at all, a longer run would not help. The control's reason says what would.
    return " A diagnosis takes more steps than were seen." if summary["steps"] else ""


def _describe_control(summary: Fields) -> str:
    """Nothing for the best kind, which needs no explaining."""
    if summary["control"] in (None, Kind.PER_GPU.value):
        return ""
    return f" Its control is {summary['control']}, as {summary['control_reason']}."


def describe_changes(changes: Fields) -> str:
    names = {"speed": "speed", "power": "power", "energy": "energy per step"}
    return ", ".join(
        f"{name} {_change(changes[key])}" for key, name in names.items() if changes[key]
    )


def _change(change: Fields) -> str:
    interval = f" ({change['low']:+.2%} to {change['high']:+.2%})" if "low" in change else ""
    return f"{change['change']:+.{2 if interval else 1}%}{interval}"
