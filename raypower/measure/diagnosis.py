"""Says which GPUs hold a job back, why, and what each mode could gain."""

import math
from collections.abc import Sequence

import numpy as np

from raypower.arrays import Floats
from raypower.measure import host_lag
from raypower.measure.chance import largest_z_by_chance
from raypower.measure.gains import Gains
from raypower.measure.window import WindowSummary
from raypower.protocol.state import Diagnosis, Straggler

_FEWEST_STEPS = 10
_MOST_STRAGGLERS = 8
# A lateness under this is real, and too small to matter.
_TRIVIAL_LATENESS = 0.004
# So is a host's lag under this share of the step.
_TRIVIAL_LAG = 0.003
# A held GPU's median start is this many times the others', on top of what its own slowness adds.
_HELD_RATIO = 1.2
# With no throttle reasons to go by, a GPU this hot is taken to be thermally throttled.
_HOT_C = 85.0
# The share of a change in clock that shows in speed.
_SPEED_PER_CLOCK = 0.85

WORDS = {
    "power": "is power-limited",
    "thermal": "is thermally throttled",
    "external": "is limited from outside",
    "host": "is held by its host",
    "work": "has more work than the others",
    "unknown": "is slow, with no clock reading to say why",
}


def diagnose(
    summary: WindowSummary | None,
    nominal_mhz: Sequence[float | None] | None = None,
    max_slowdown: float = 0.0,
) -> Diagnosis | None:
    """None until there are steps enough.

    `max_slowdown` is the speed that `gpu-red` could still give up.
    """
    if summary is None or summary.steps < _FEWEST_STEPS:
        return None
    found = []
    gains = Gains(slack=0.0, max_slowdown=max_slowdown, can_hasten=False)
    if len(summary.lead_s) == 1:
        finding = "One GPU has no straggler."
    elif not summary.has_marks:
        finding = "Only whole steps are seen, so no straggler can be named."
    else:
        case = _Case(summary, nominal_mhz)
        found = [case.explain(index) for index in case.stragglers()]
        finding = _no_straggler(summary.cap_w)
        if found:
            cause = found[0]["cause"]
            finding = f"Rank {found[0]['rank']} {WORDS[cause]}."
            if cause == "host":
                finding += " Watts cannot cure that: look at its data loader."
            else:
                gains = Gains(case.slack(), max_slowdown, cause not in ("thermal", "external"))
    text = " ".join([finding, *gains.sentences()])
    return {"summary": text, "stragglers": found, "gains": gains.fields()}


def _no_straggler(caps_w: Floats) -> str:
    """GPUs that keep pace under unequal caps may do so because of them."""
    if np.ptp(caps_w) > 0:
        return (
            "Under these unequal caps no GPU stands out from the noise, "
            "so balancing has nothing more to gain."
        )
    return "No GPU stands out from the noise, so balancing has nothing to gain."


def _lag(behind_ms: float) -> str:
    return f"{abs(behind_ms):.1f} ms {'behind' if behind_ms >= 0 else 'ahead'}"


class _Case:
    def __init__(self, summary: WindowSummary, nominal_mhz: Sequence[float | None] | None) -> None:
        self._summary = summary
        self._nominal_mhz = nominal_mhz
        count = len(summary.lead_s)
        z_limit = largest_z_by_chance(count)
        self._late = summary.lateness - summary.lateness.mean()
        self._is_late = self._late > max(z_limit * summary.lateness_error, _TRIVIAL_LATENESS)

        clocks_mhz = summary.clock_mhz
        self._deficit: Floats = clocks_mhz.mean() / clocks_mhz - 1
        self._held_s = summary.start_s - host_lag.usual(summary.start_s)
        slowness = (1 + summary.lateness) / (1 + host_lag.usual(summary.lateness)) - 1
        slowness = np.maximum(np.fmax(self._deficit, slowness), 0.0)
        noise_s = max(2 * z_limit * summary.start_error_s, _TRIVIAL_LAG * summary.step_s)
        # The host is the cause only if its lag makes up most of the GPU's lateness.
        half_late_s = 0.5 * (summary.lateness - np.median(summary.lateness)) * summary.arrival_s
        self._is_held = host_lag.is_held(
            summary.start_s, _HELD_RATIO + slowness, least_lag_s=np.maximum(noise_s, half_late_s)
        )

    def stragglers(self) -> list[int]:
        """The worst first, and only those at least half as bad."""
        late_s = np.where(self._is_late, self._late * self._summary.arrival_s, 0.0)
        late_s = np.where(self._is_held, np.maximum(late_s, self._held_s), late_s)
        worst = np.argsort(-late_s)[:_MOST_STRAGGLERS].tolist()
        return [index for index in worst if late_s[index] > late_s.max() / 2]

    def explain(self, index: int) -> Straggler:
        return {"rank": index, "cause": self._cause(index), "evidence": self._evidence(index)}

    def slack(self) -> float:
        """The share by which the mean GPU is ahead of the last."""
        # Under FSDP a lead levels off, and the clocks show more of the difference.
        by_clock = _SPEED_PER_CLOCK * np.nan_to_num(self._deficit)
        last = int(self._late.argmax())
        ahead = np.maximum(self._late[last] - self._late, by_clock[last] - by_clock)
        return float(np.clip(ahead, 0, 0.5).mean())

    def _cause(self, index: int) -> str:
        reasons = self._summary.throttle[index]
        deficit = self._deficit[index]
        if self._is_held[index]:
            return "host"
        for cause in ("external", "thermal"):
            if cause in (reasons or ()):
                return cause
        if math.isnan(deficit):
            return "unknown"
        # A GPU with a plainly lower clock that still arrives earlier must have less to do.
        earlier = self._late < self._late[index] / 2
        if deficit < 0.5 * self._late[index] or (self._deficit[earlier] > deficit + 0.003).any():
            return "work"
        if reasons is None:
            return "thermal" if self._summary.temp_c[index] >= _HOT_C else "power"
        # Neither its cap nor its heat holds it: its clocks are locked, or the like.
        return "power" if "power" in reasons else "external"

    def _evidence(self, index: int) -> list[str]:
        summary = self._summary
        others_s = np.delete(summary.marks_s, index, axis=0)
        behind_ms = (summary.marks_s[index] - np.median(others_s, axis=0)) * 1e3
        evidence = []
        if not math.isnan(behind_ms[0] + behind_ms[-1]):
            evidence.append(
                f"against the other GPUs' median, {_lag(behind_ms[0])} at the first mark, "
                f"and {_lag(behind_ms[-1])} at the last"
            )
        deficit = self._deficit[index]
        if not math.isnan(deficit):
            nominal_mhz = self._nominal_mhz and self._nominal_mhz[index]
            share = (
                f"{summary.clock_mhz[index] / nominal_mhz:.0%} of nominal, " if nominal_mhz else ""
            )
            evidence.append(
                f"clock {summary.clock_mhz[index]:.0f} MHz: {share}"
                f"{1 / (1 + deficit) - 1:+.1%} against the job's mean"
            )
        temp_c = summary.temp_c[index]
        if not math.isnan(temp_c):
            evidence.append(f"{temp_c:.0f} °C, against a mean of {np.nanmean(summary.temp_c):.0f}")
        if not math.isnan(summary.power_w[index] + summary.cap_w[index]):
            evidence.append(f"draws {summary.power_w[index]:.0f} of {summary.cap_w[index]:.0f} W")
        reasons = summary.throttle[index]
        if reasons is not None:
            evidence.append(f"throttle reasons: {', '.join(reasons) or 'none'}")
        return evidence
