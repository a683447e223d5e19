"""Why one GPU is slow, as far as its sensors tell, and their readings as evidence."""

import math

import numpy as np

from raypower.measure.window import WindowSummary

# The share of a change in clock that shows in speed.
SPEED_PER_CLOCK = 0.85
# With no throttle reasons to go by, a GPU this hot is taken to be thermally throttled.
_HOT_C = 85.0

WORDS = {
    "power": "is power-limited",
    "thermal": "is thermally throttled",
    "external": "is limited from outside",
    "host": "is held by its host",
    "work": "has more work than the others",
    "unknown": "is slow, with no clock reading to say why",
}
# A higher cap does not make a GPU with one of these faster.
BEYOND_WATTS = ("external", "thermal")


def cause_by_sensors(summary: WindowSummary, index: int, clock_explains: bool | None) -> str:
    """`clock_explains`: whether its clock is low enough for its lateness, or None if unread."""
    reasons = summary.throttle[index]
    for cause in BEYOND_WATTS:
        if cause in (reasons or ()):
            return cause
    if clock_explains is None:
        return "unknown"
    if not clock_explains:
        return "work"
    if reasons is None:
        return "thermal" if summary.temp_c[index] >= _HOT_C else "power"
    # Neither its cap nor its heat holds it: its clocks are locked, or the like.
    return "power" if "power" in reasons else "external"


def clock_evidence(
    clock_mhz: float, nominal_mhz: float | None, deficit: float, against: str
) -> list[str]:
    """`deficit` is the share by which the clock of `against` is higher. NaN gives no evidence."""
    if math.isnan(deficit):
        return []
    share = f"{clock_mhz / nominal_mhz:.0%} of nominal, " if nominal_mhz else ""
    return [f"clock {clock_mhz:.0f} MHz: {share}{1 / (1 + deficit) - 1:+.1%} against {against}"]


def sensor_evidence(summary: WindowSummary, index: int) -> list[str]:
    """Its temperature, draw and throttle reasons, where they are known."""
    evidence = []
    temp_c = summary.temp_c[index]
    if not math.isnan(temp_c):
        evidence.append(f"{temp_c:.0f} °C, against a mean of {np.nanmean(summary.temp_c):.0f}")
    if not math.isnan(summary.power_w[index] + summary.cap_w[index]):
        evidence.append(f"draws {summary.power_w[index]:.0f} of {summary.cap_w[index]:.0f} W")
    reasons = summary.throttle[index]
    if reasons is not None:
        evidence.append(f"throttle reasons: {', '.join(reasons) or 'none'}")
    return evidence
