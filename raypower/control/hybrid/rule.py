"""The hybrid rule: given what has been learned, is a move worth making? It keeps no state."""

import math

import numpy as np

from raypower.arrays import Floats
from raypower.control.adaptive.rule import against_bound
from raypower.control.hybrid.job_model import JobModel
from raypower.control.hybrid.planner import Planner
from raypower.control.policy import Move

# A move must be expected to gain this share of speed or of energy, or to free this of the watts.
_WORTH_SPEED = 0.0003
_WORTH_ENERGY = 0.0005
_WORTH_WATTS = 0.01
# With the slowdown's standard error above this, only a baseline can tell which way to move.
_MOST_SLOWDOWN_ERROR = 0.03
# A slowdown this near to its bound is left alone, however well it is known.
_LEAST_TOLERANCE = 0.0005
# Further over its bound than this, it makes no move but to back off.
_HARMLESS_EXCESS = 0.002
# A move may add this much more than is allowed, if every slope is this many deviations steeper.
_RISK = 0.01
_RISK_DEVIATIONS = 2.0
# One step may be this many standard deviations long by chance.
_NOISE_Z = 3.0
_SHRINK = 0.8
_MOST_SHRINKS = 20


def gain_speed(model: JobModel, planner: Planner, tuned_w: Floats) -> Move | None:
    """For `gpu-realloc` and `cpu-slosh`: put the budget's watts where they shorten the step."""
    planned_w = _within_risk(model, planner, planner.fastest_w(), allowed=0.0)
    # The caps in force are rounded down, and asking again would not win that back.
    speedup = min(planner.added(tuned_w), 0.0) - planner.added(planned_w)
    if speedup > _WORTH_SPEED:
        return Move(
            planned_w, f"moving watts to the longest path, for about {speedup:.2%} more speed"
        )
    if planned_w.sum() < (1 - _WORTH_WATTS) * planner.caps_w.sum() and speedup > -_WORTH_SPEED:
        return Move(planned_w, "leaving unspent the watts that cannot speed the job up")
    return None


def start_again(model: JobModel, planner: Planner, baseline_w: Floats, bound: float) -> Move | None:
    """After a change: would the baseline now be far faster than `bound` allows?"""
    slowdown = -planner.added(baseline_w)
    if slowdown > math.log1p(bound) + _RISK + _NOISE_Z * math.sqrt(model.log_step_variance):
        return Move(baseline_w, "back to the baseline, as the job or its budget has changed")
    return None


def room_under(bound: float, model: JobModel) -> float:
    """How much `gpu-red` may still add to ln(step time)."""
    return math.log1p(bound) - max(0.0, model.slowdown.slowdown)


def save_power(model: JobModel, planner: Planner, bound: float) -> Move | None:
    """For `gpu-red`: find the caps of least energy that keep the slowdown within `bound`."""
    if model.slowdown.error > _MOST_SLOWDOWN_ERROR:
        return None
    room = room_under(bound, model)
    # Just after a move, the slowdown is known from few steps.
    tolerance = max(_LEAST_TOLERANCE, bound / 50, 2 * math.sqrt(model.log_step_variance))
    if -tolerance < room < -_HARMLESS_EXCESS:
        # More steps will show whether to back off.
        return None
    if model.is_tuned and abs(room) < tolerance:
        room = 0.0
    standing = against_bound(math.expm1(model.slowdown.slowdown), bound)
    planned_w = planner.thriftiest_w(room)
    if room < 0:
        return Move(np.maximum(planned_w, planner.caps_w), f"backing off, as {standing}")
    planned_w = _within_risk(model, planner, planned_w, allowed=max(room, 0.0))
    if planner.energy_saved(planned_w) > _WORTH_ENERGY:
        if room:
            return Move(planned_w, f"saving energy, as {standing}")
        return Move(planned_w, "saving energy at the same speed, which is at about the limit")
    return None


def _within_risk(model: JobModel, planner: Planner, planned_w: Floats, allowed: float) -> Floats:
    """As much of the move as would do little harm if the slopes were wrong."""
    for _ in range(_MOST_SHRINKS):
        if model.worst_added(planner, planned_w, _RISK_DEVIATIONS) <= allowed + _RISK:
            break
        planned_w = planner.caps_w + _SHRINK * (planned_w - planner.caps_w)
    return planned_w
