"""The limit that a budget window sets at each moment. Times are in Unix seconds.

A ramp is a staircase that stays under the straight line from one limit to the other.
Each step down comes `LEAD_S` early, so that the caps fit it on time. No step up comes early.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from raypower.protocol.grants import HEARTBEAT_S
from raypower.protocol.state import WindowPhase
from raypower.protocol.windows import Window

# A cut takes one heartbeat to reach a node, and one to be read back. The rest allows for a lost
# heartbeat, and for a large cluster's slower sharing out.
LEAD_S = 5 * HEARTBEAT_S
# Each step shares the watts out afresh, and sends `gpu-red` jobs back to their baselines.
_MOST_STEPS = 10
# A step is in force before the next one comes.
_SHORTEST_STEP_S = LEAD_S


class Cut(NamedTuple):
    """A window that applies. `depth` is how far down its ramp it is, and 1 for the full limit."""

    window: Window
    depth: float

    def limit_w(self, standing_w: float | None, overhead_w: float | None = None) -> float:
        """For a level with this standing limit, whose nodes draw this besides their GPUs."""
        window = self.window
        limit_w = window.limit_w
        if window.overhead_w is not None:
            # The nodes that have joined since it was set count at the wall too.
            limit_w -= max(0.0, (overhead_w or 0.0) - window.overhead_w)
        top_w = min((w for w in (standing_w, window.found_w) if w is not None), default=limit_w)
        return limit_w + math.floor((1 - self.depth) * max(0.0, top_w - limit_w) + 1e-6)


class Lowest(NamedTuple):
    """Of a level's limits: the lowest, the lowest window's, and the lowest that is forced."""

    limit_w: float | None = None
    window_w: float | None = None
    forced_w: float | None = None


def lowest_limits(
    cuts: Sequence[Cut], standing_w: float | None, is_forced: bool, overhead_w: float | None = None
) -> Lowest:
    """`cuts` are one level's, and `is_forced` is for its standing limit."""
    standing = [] if standing_w is None else [standing_w]
    windows_w = [cut.limit_w(standing_w, overhead_w) for cut in cuts]
    forced_w = [w for cut, w in zip(cuts, windows_w, strict=True) if cut.window.force]
    return Lowest(
        limit_w=min(windows_w + standing, default=None),
        window_w=min(windows_w, default=None),
        forced_w=min(forced_w + standing if is_forced else forced_w, default=None),
    )


def depth(window: Window, time_s: float) -> float:
    """From 0, where the window sets no limit, to 1."""
    time_s = _never_earlier(window, time_s)
    if window.until_s is not None and time_s >= window.until_s:
        return _depth_rising(time_s - window.until_s, window.ramp_s)
    return _depth_falling(window.from_s - LEAD_S - time_s, fall_s(window))


def fall_s(window: Window) -> float:
    """The length of the ramp down. It is shorter if the window was set too late for all of it."""
    return max(0.0, min(window.ramp_s, window.from_s - window.set_s))


def is_over(window: Window, time_s: float) -> bool:
    return window.until_s is not None and time_s >= window.until_s + window.ramp_s


def phase(window: Window, time_s: float) -> WindowPhase:
    if window.until_s is not None and time_s >= window.until_s:
        return "ramping-up"
    reached = depth(window, time_s)
    if reached == 0:
        return "scheduled"
    return "holding" if reached == 1 else "ramping-down"


def _never_earlier(window: Window, time_s: float) -> float:
    """A clock that is set back lifts no cut that has been made."""
    return time_s if window.reached_s is None else max(time_s, window.reached_s)


def _depth_falling(left_s: float, ramp_s: float) -> float:
    if left_s <= 0:
        return 1.0
    if left_s > ramp_s:
        return 0.0
    steps = _steps(ramp_s)
    return min(steps, math.floor((ramp_s - left_s) * steps / ramp_s) + 1) / steps


def _depth_rising(since_s: float, ramp_s: float) -> float:
    if since_s >= ramp_s:
        return 0.0
    steps = _steps(ramp_s)
    return (steps - math.floor(since_s * steps / ramp_s)) / steps


def _steps(ramp_s: float) -> int:
    return max(1, min(_MOST_STEPS, int(ramp_s // _SHORTEST_STEP_S)))
