"""A simulated 100 hours, with a checkpoint every hour."""

import itertools
import pickle

import numpy as np

from benchmarks.common import FIRST_SEED, in_parallel, realloc, table
from raypower.config import Config
from raypower.control import Controller
from raypower.sim.run import play, uniform
from raypower.sim.scenario import Event, Scenario

HOURS, STEP_S, GPUS = 100, 2.0, 16
HOUR_STEPS = int(3600 / STEP_S)
WINDOW_STEPS = 5 * HOUR_STEPS


def describe(steps) -> list[str]:
    truths = [truth for _, truth, _ in steps]
    usual_s = np.median([truth.step_s for truth in truths])
    truths = [truth for truth in truths if truth.step_s < 2 * usual_s]
    step_s = np.array([truth.step_s for truth in truths])
    clock_mhz = np.mean([truth.clock_mhz for truth in truths], axis=0)
    return [
        f"{step_s.mean():.4f} s",
        f"{step_s.std() / step_s.mean():.2%}",
        f"{np.mean([truth.power_w.sum() for truth in truths]):.0f} W",
        f"{clock_mhz.max() / clock_mhz.min() - 1:.1%}",
        f"{np.mean([truth.wait_s for truth in truths]) * 1e3:.0f} ms",
    ]


def soak(config: Config) -> list[list[str]]:
    stalls = [Event("checkpoint", h * HOUR_STEPS, 20.0, steps=1) for h in range(1, HOURS)]
    scenario = Scenario(gpus=GPUS, step_s=STEP_S, seed=FIRST_SEED, events=tuple(stalls))
    before = itertools.islice(play(scenario, config, uniform), 100, WINDOW_STEPS)
    rows, made = [[config.mode, "untouched", *describe(before), ""]], []
    steps = play(scenario, config, lambda *both: made.append(Controller(*both)) or made[0])
    for name, skipped_h in (("hours 1–5", 1), ("hours 96–100", HOURS - 11)):
        start = skipped_h * HOUR_STEPS
        figures = describe(itertools.islice(steps, start, start + WINDOW_STEPS))
        rows.append([config.mode, name, *figures, f"{len(pickle.dumps(made[0])) / 1e3:.1f} kB"])
    return rows


def main() -> None:
    table(
        f"{GPUS} H100s, simulated",
        ("Mode", "", "Step", "Its variation", "Power", "Clock spread", "Wait", "Controller's size"),
        itertools.chain(*in_parallel(soak, [realloc(GPUS), Config(mode="gpu-red")])),
    )
