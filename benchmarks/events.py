"""How `adaptive` meets a failing fan, a lagging loader, a new workload, and nothing at all."""

import itertools
from dataclasses import replace

import numpy as np

from benchmarks.common import FIRST_SEED, fixed, in_parallel, realloc, table
from raypower.config import Config
from raypower.sim.oracle import best_caps_w
from raypower.sim.parts import PARTS
from raypower.sim.run import run, uniform
from raypower.sim.scenario import Event, Scenario

AT, LAG_STEPS, STEPS = 400, 60, 1000
SETTLED = slice(700, STEPS)
FAN = Event("fan-failure", AT, 0.4, gpu=3)
STALL = Event("checkpoint", 200, 30.0, steps=1)
EVENTS = {
    "A fan fails": (FAN,),
    "A fan fails, after a stall": (STALL, FAN),
    "The workload changes": (Event("workload-change", AT, 0.3),),
}


def cases(first_seed: int = FIRST_SEED) -> list[Scenario]:
    grid = itertools.product((8, 64), (0.2, 0.55, 0.9), ("ddp", "fsdp"))
    return [
        Scenario(
            part=PARTS["h100"].with_elasticity(elasticity),
            gpus=gpus,
            parallel=parallel,
            uneven=0.005,
            seed=first_seed + number,
        )
        for number, (gpus, elasticity, parallel) in enumerate(grid)
    ]


def config_of(mode: str, scenario: Scenario) -> Config:
    return realloc(scenario.gpus) if mode == "gpu-realloc" else Config(mode="gpu-red")


def recovery(case: tuple[Scenario, str]) -> tuple[float, float]:
    """Steps until the first decision after the event, and the share of the oracle's gain."""
    scenario, config = case[0], config_of(case[1], case[0])
    base, trace = run(scenario, config, STEPS, uniform), run(scenario, config, STEPS)
    oracle = run(scenario, config, STEPS, fixed(best_caps_w(scenario, config)))
    acted = min((d.step - AT for d in trace.decisions if d.step >= AT), default=np.inf)
    if config.mode == "gpu-red":
        return acted, trace.energy_change(base, SETTLED) / oracle.energy_change(base, SETTLED)
    return acted, trace.speed_change(base, SETTLED) / oracle.speed_change(base, SETTLED)


def after_loader(case: tuple[Scenario, str]) -> float:
    scenario, config = case[0], config_of(case[1], case[0])
    lagging = replace(scenario, events=(Event("slow-loader", AT, 0.1, LAG_STEPS, gpu=3),))
    end = AT + LAG_STEPS + 40
    steps = slice(end, end + 10)
    return run(lagging, config, steps.stop).speed_change(run(scenario, config, steps.stop), steps)


def moves_on_twins(case: tuple[Scenario, str, float]) -> int:
    scenario = replace(case[0], spread=0.0, uneven=0.0, jitter=case[2])
    return len(run(scenario, config_of(case[1], scenario), 800).decisions)


def main(first_seed: int = FIRST_SEED) -> None:
    modes, rows = ("gpu-realloc", "gpu-red"), []
    scenarios = cases(first_seed)
    for (name, events), mode in itertools.product(EVENTS.items(), modes):
        struck = [(replace(scenario, events=events), mode) for scenario in scenarios]
        acted, share = np.array(in_parallel(recovery, struck)).T
        steps = f"{np.median(acted):.0f}", f"{acted.max():.0f}"
        rows.append([name, mode, *steps, f"{share.mean():.0%}", f"{share.min():.0%}"])
    table(
        f"Simulated, {len(scenarios)} clusters",
        ("Event", "Mode", "Steps to act", "Worst", "Of oracle", "Worst"),
        rows,
    )
    rows = []
    for mode in modes:
        speed = np.array(in_parallel(after_loader, [(s, mode) for s in scenarios]))
        twins = itertools.product(scenarios, [mode], (0.003, 0.02))
        moves = np.array(in_parallel(moves_on_twins, twins))
        rows.append([mode, f"{speed.min():+.2%}", f"{moves.mean():.1f}", moves.max()])
    table(
        "Simulated",
        ("Mode", "Speed 40 steps after a loader's lag, worst", "Moves on identical GPUs", "Worst"),
        rows,
    )
