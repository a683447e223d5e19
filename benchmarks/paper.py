"""The three modes on one simulated MI300X node at the paper's spread, beside its results."""

from dataclasses import replace

import numpy as np

from benchmarks.common import FIRST_SEED, in_parallel, table
from raypower.config import Config
from raypower.control import Controller
from raypower.sim.parts import PARTS
from raypower.sim.run import run, uniform
from raypower.sim.scenario import Scenario

STEPS, SETTLED, SEEDS = 1500, slice(1000, 1500), 12
NODE = Scenario(part=PARTS["mi300x"], parallel="fsdp", found_w=700)
# The paper's speed and power.
PAPER = {"gpu-red": ("0%", "−4%"), "gpu-realloc": ("+3%", "0%"), "cpu-slosh": ("+4%", "+3%")}


def sloshed(config, gpus):
    controller = Controller(config, gpus)
    if config.mode == "cpu-slosh":
        controller.set_credit({gpus[0].node: config.max_slosh_w * len(gpus)})
    return controller


def changes(case: tuple[str, str, int]) -> tuple[float, float]:
    mode, policy, seed = case
    scenario, config = replace(NODE, seed=seed), Config(mode=mode, policy=policy)
    base, trace = run(scenario, config, STEPS, uniform), run(scenario, config, STEPS, sloshed)
    speed = trace.speed_change(base, SETTLED)
    return speed, (1 + trace.energy_change(base, SETTLED)) * (1 + speed) - 1


def main() -> None:
    rows = []
    for mode, paper in PAPER.items():
        row = [mode, " / ".join(paper)]
        for policy in ("lit-silicon", "adaptive"):
            cases = [(mode, policy, FIRST_SEED + seed) for seed in range(SEEDS)]
            row.append("{:+.1%} / {:+.1%}".format(*np.mean(in_parallel(changes, cases), axis=0)))
        rows.append(row)
    table(
        f"Speed / GPU power, means of {SEEDS} nodes",
        ("Mode", "The paper, measured", "lit-silicon, simulated", "adaptive, simulated"),
        rows,
    )
