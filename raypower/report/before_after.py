"""Compares a record's samples from before the first move with later ones. That is no proof.

It serves the runs that have no baseline blocks to go by.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats
from raypower.measure.step_changes import Finding, StepChanges
from raypower.report.fields import Fields
from raypower.report.record import Point, Record

# At first the GPUs are cold, and the sensors still show them idle.
_COLD_POINTS = 3
_MOST_POINTS = 30
# A change is within the noise unless it is this many standard errors, and this share.
# The share is what GPUs that are still warming up do by themselves.
_CLEAR_Z = 4.0
_LEAST_CHANGE = 0.003
_FEWEST_POINTS = 3
# A limit that moves by this share is another budget.
_SAME_LIMIT = 0.005


class BeforeAndAfter(NamedTuple):
    """`clear` names those of the `changes` that stand out from the noise."""

    changes: Fields
    clear: set[str]


def before_and_after(record: Record) -> BeforeAndAfter | None:
    """None unless there are samples on both sides of the move, of one workload and one budget."""
    points = _around_first_move(record)
    before = list(itertools.takewhile(lambda point: not point.tuned, points))
    cold = max(min(_COLD_POINTS, len(before) - 1), len(before) // 3, 1)
    before = before[cold:][-_MOST_POINTS:]
    tuned = [point for point in points if point.tuned]
    after = tuned[len(tuned) // 2 :][-_MOST_POINTS:]
    if not (before and after):
        return None
    changes: Fields = {"pairs": 0, "proven": False}
    clear = set()
    logs_after = _logs(after)
    for name, old in _logs(before).items():
        new = logs_after[name]
        change = float(np.median(new) - np.median(old))
        changes[name] = {"change": math.expm1(change)} if math.isfinite(change) else None
        if abs(change) > max(_CLEAR_Z * _standard_error(old, new), _LEAST_CHANGE):
            clear.add(name)
    return BeforeAndAfter(changes, clear) if changes["speed"] else None


def _around_first_move(record: Record) -> list[Point]:
    points = [point for point in record.points if point.step_s is not None and point.step_s > 0]
    moved_s = next((point.time_s for point in points if point.tuned), None)
    if moved_s is None:
        return []
    spans_s = [*_workload_changes_s(points), *_budget_changes_s(record)]
    from_s = max((end_s for _, end_s in spans_s if end_s <= moved_s), default=-math.inf)
    until_s = min((start_s for start_s, end_s in spans_s if end_s > moved_s), default=math.inf)
    return [point for point in points if from_s <= point.time_s <= until_s]


def _workload_changes_s(points: list[Point]) -> list[tuple[float, float]]:
    """For each change, the last time before it and the first after it."""
    changes = StepChanges()
    spans_s = []
    usual = 0
    for index, (last, point) in enumerate(itertools.pairwise([points[0], *points])):
        if len(point.cap_w) != len(last.cap_w):
            spans_s.append((last.time_s, point.time_s))
            continue
        moves = np.abs(_log(point.cap_w) - _log(last.cap_w))
        finding = changes.see(point.step_s or math.nan, float(np.nan_to_num(moves).max()))
        if finding is Finding.NEW_WORKLOAD:
            spans_s.append((points[usual].time_s, points[usual + 1].time_s))
        if finding is not Finding.ODD:
            usual = index
    return spans_s


def _budget_changes_s(record: Record) -> list[tuple[float, float]]:
    spans_s = []
    limits = [(f.time_s, sum(use.limit_w or 0.0 for use in f.budgets)) for f in record.findings]
    limits = [(time_s, limit_w) for time_s, limit_w in limits if limit_w]
    for (last_s, last_w), (time_s, limit_w) in itertools.pairwise(limits):
        if not math.isclose(last_w, limit_w, rel_tol=_SAME_LIMIT):
            spans_s.append((last_s, time_s))
    return spans_s


def _logs(points: list[Point]) -> dict[str, Floats]:
    time = _log([point.step_s for point in points])
    power = _log([np.array(point.power_w or [None], dtype=float).sum() for point in points])
    return {"speed": -time, "power": power, "energy": time + power}


def _log(values: list[float | None]) -> Floats:
    """No step takes no time, and no GPU draws nothing, so such a value is a missing one."""
    numbers = np.array(values, dtype=float)
    return np.asarray(np.log(np.where(numbers > 0, numbers, np.nan)))


def _standard_error(old: Floats, new: Floats) -> float:
    """Of the difference between their means, if both scatter alike."""
    if len(new) < _FEWEST_POINTS:
        return math.inf
    variance = (len(old) * old.var() + len(new) * new.var()) / (len(old) + len(new) - 2)
    return math.sqrt(variance * (1 / len(old) + 1 / len(new)))
