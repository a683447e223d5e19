"""Compares the demo's job before its caps could move with every step after that."""

import math
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from raypower.arrays import Floats
from raypower.measure.proof import student_t

# Neighbouring steps share the machine's moods, so the intervals come from the means of blocks.
BLOCK_STEPS = 10

Job = dict[str, Any]


class Log(NamedTuple):
    """What the loop itself noted as each step began: the time, and all GPUs' energy counters."""

    time_s: Floats
    energy_j: Floats

    def blocks(self, steps: range) -> tuple[Floats, Floats]:
        """The mean step time and the mean power of each block of these steps."""
        edges = np.arange(steps.start, steps.stop + 1, BLOCK_STEPS)
        spans_s = np.diff(self.time_s[edges])
        return spans_s / BLOCK_STEPS, np.diff(self.energy_j[edges]) / spans_s


def compare(log: Log, states: list[Job], before: range, after: range) -> dict[str, Any]:
    """The changes, with their 95% intervals. The GPUs' own figures are from the job's `states`."""
    old_s, old_w = log.blocks(before)
    new_s, new_w = log.blocks(after)
    old = _side(old_s, old_w, states, before)
    new = _side(new_s, new_w, states, after)
    speed = old["step_s"] / new["step_s"]
    power = new["power_w"] / old["power_w"]
    clocks_mhz = [gpu["clock_mhz"] for gpu in old["gpus"]]
    return {
        "clock_spread": max(clocks_mhz) / min(clocks_mhz) - 1,
        "power_change": power - 1,
        "power_interval": _interval(power, old_w, new_w),
        "throughput_change": speed - 1,
        "throughput_interval": _interval(speed, old_s, new_s),
        "before": old,
        "after": new,
    }


def _interval(ratio: float, old: Floats, new: Floats) -> list[float]:
    """Around a ratio of two means, each of which is as unsure as its own blocks scatter."""
    variance = sum(side.var(ddof=1) / len(side) / side.mean() ** 2 for side in (old, new))
    margin = student_t(min(len(old), len(new)) - 1) * math.sqrt(variance)
    return [ratio * math.exp(-margin) - 1, ratio * math.exp(margin) - 1]


def _side(steps_s: Floats, power_w: Floats, states: list[Job], steps: range) -> dict[str, Any]:
    seen = [job["gpus"] for job in states if job["step"] in steps]
    gpus = [
        {key: own[0][key] for key in ("rank", "id", "node")}
        | {
            key: fmean(gpu[key] for gpu in own)
            for key in ("cap_w", "power_w", "clock_mhz", "lead_s")
        }
        for own in zip(*seen, strict=True)
    ]
    return {
        "step_s": float(steps_s.mean()),
        "power_w": float(np.average(power_w, weights=steps_s)),
        "gpus": gpus,
    }
