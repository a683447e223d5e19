"""The verdict on a run, from its record."""

import itertools

from raypower.measure.kinds import Kind
from raypower.report.fields import Fields
from raypower.report.record import Findings, Point, Record
from raypower.report.results import Result, find_result, measures_saving
from raypower.report.wording import (
    J_PER_KWH,
    count,
    describe_changes,
    describe_energy,
    describe_saving,
)

__all__ = ["describe_changes", "describe_saving", "first_findings", "summarise"]


def summarise(record: Record, price_per_kwh: float | None = None) -> Fields:
    """As plain values; docs/record.md describes them."""
    last = record.findings[-1] if record.findings else None
    result = find_result(record)
    used_j, tuned_j = _energy_j(record.points)
    energy_kwh = used_j / J_PER_KWH if used_j else None
    saved_kwh = _saved_kwh(result, tuned_j) if result else None
    source = "counters" if last and last.counters else "power sensors"
    summary = {
        "id": record.header.id,
        "name": record.header.name,
        "simulated": record.header.simulated,
        "started_s": record.header.time_s,
        "mode": last.mode if last else record.header.settings.get("mode", "observe"),
        "outcome": record.end.outcome if record.end else None,
        "control": last.control if last else None,
        "control_reason": last.control_reason if last else None,
        "gpus": len(record.gpus),
        "steps": record.points[-1].step if record.points else 0,
        "changes": result.changes if result else None,
        "saving": result.saving if result else None,
        "energy_kwh": energy_kwh,
        "energy_from": source if last and used_j else None,
        "energy_money": _money(energy_kwh, price_per_kwh),
        "saved_kwh": saved_kwh,
        "saved_money": _money(saved_kwh, price_per_kwh),
        "diagnosis": _diagnosis(record),
        "warnings": last.warnings if last else [],
    }
    verdict = result.text if result else _describe_run(record, summary)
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


def _diagnosis(record: Record) -> Fields | None:
    """A forecast is for a job that only observes. Beside a result, it could only disagree."""
    first = first_findings(record)
    if first is None or first.diagnosis is None:
        return None
    if all(findings.mode == "observe" for findings in record.findings):
        return first.diagnosis
    return first.diagnosis | {"summary": first.diagnosis.get("finding", first.diagnosis["summary"])}


def _saved_kwh(result: Result, tuned_j: float) -> float | None:
    if result.saving:
        return float(result.saving["saved_j"]) / J_PER_KWH
    if result.energy_change is None or result.energy_change <= -1:
        return None
    return (tuned_j / (1 + result.energy_change) - tuned_j) / J_PER_KWH


def _money(energy_kwh: float | None, price_per_kwh: float | None) -> float | None:
    return None if energy_kwh is None or price_per_kwh is None else energy_kwh * price_per_kwh


def _energy_j(points: list[Point]) -> tuple[float, float]:
    """In all, and under tuned caps. The count starts again with each coordinator."""
    used_j = tuned_j = before_j = 0.0
    for point in points:
        spent_j = point.energy_j - before_j if point.energy_j >= before_j else point.energy_j
        used_j = used_j + spent_j
        tuned_j = tuned_j + spent_j * point.tuned
        before_j = point.energy_j
    return used_j, tuned_j


def _describe_run(record: Record, summary: Fields) -> str:
    """The verdict on a run that has no result."""
    steps = count(summary["steps"], "step") if summary["steps"] else "no steps"
    used_kwh = summary["energy_kwh"]
    energy = f", which used {describe_energy(used_kwh)}" if used_kwh else ""
    label = " (simulated)" if summary["simulated"] else ""
    run = f"{steps} on {count(summary['gpus'], 'GPU')}{energy}{label}."
    has_moved = any(point.tuned for point in record.points)
    if not summary["steps"] or (summary["mode"] == "observe" and not has_moved):
        return f"Observed {run}{_describe_finding(summary)}"
    if not has_moved:
        return f"Saw {run} The caps stayed at the baseline.{_describe_finding(summary)}"
    return f"Saw {run} {_why_no_result(record, summary)}"


def _why_no_result(record: Record, summary: Fields) -> str:
    settings = record.header.settings
    remedy = (
        "run it for longer" if settings.get("prove") else "run it for longer, or set prove=True"
    )
    if not measures_saving(record):
        return (
            "What the caps did is not known, as too few steps of one workload and one budget "
            f"lie on both sides of their first move; {remedy}."
        )
    if not summary["energy_kwh"]:
        return "Its saving is not known, as its GPUs gave no power readings."
    is_papers_rule = settings.get("policy") == "lit-silicon" and summary["control"] == "per-gpu"
    if is_papers_rule and not settings.get("prove"):
        return (
            "Its saving is not known, as the lit-silicon policy runs no baseline blocks; "
            "set prove=True for some."
        )
    return (
        "Its saving is not known, as no baseline block could be compared with tuned steps; "
        f"{remedy}. A longer run will not help if it stalls every few seconds."
    )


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
