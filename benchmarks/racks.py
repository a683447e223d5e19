"""The budget tree in the simulator: one job across uneven racks, and three jobs at once."""

from dataclasses import replace

import numpy as np

from benchmarks.common import FIRST_SEED, fixed, in_parallel, table
from raypower.budget.limits import Limit, Limits
from raypower.config import Config, with_changes
from raypower.sim.oracle import best_caps_w
from raypower.sim.parts import PARTS
from raypower.sim.peers import PerNode
from raypower.sim.racks import run_shared
from raypower.sim.run import run
from raypower.sim.scenario import Scenario

STEPS, SETTLED, SEEDS = 500, slice(300, 500), 6
RACK_GPUS = 64
RACKS_W_PER_GPU = (520, 540, 560, 580, 600, 620, 650, 700)
CLUSTER_W_PER_GPU = 550
FLOOR_W_PER_GPU = 420
FAST = Config(mode="gpu-realloc")


def tree(racks: int) -> list[Limit]:
    limits = [
        Limit(range(rack * RACK_GPUS, (rack + 1) * RACK_GPUS), RACK_GPUS * RACKS_W_PER_GPU[rack])
        for rack in range(racks)
    ]
    return [*limits, Limit(range(racks * RACK_GPUS), racks * RACK_GPUS * CLUSTER_W_PER_GPU)]


def even_split_w(limits: list[Limit], count: int) -> np.ndarray:
    """The same cap for every GPU, as far as its rack allows."""
    return Limits(limits, count).fill(lambda pace: 700 * (1 - pace), 0.0, 1.0)


def one_job(seed: int) -> list[float]:
    part = PARTS["h100"].with_elasticity((0.2, 0.55, 0.9)[seed % 3])
    scenario = Scenario(part=part, gpus=512, parallel=("ddp", "fsdp")[seed % 2], seed=seed)
    limits = tree(8)
    even_w = even_split_w(limits, 512)

    def per_node(config, gpus):
        return PerNode(config, gpus, even_w)

    step_s = [
        run(scenario, FAST, STEPS, tuner).step_s[SETTLED].mean()
        for tuner in (fixed(even_w), per_node, fixed(best_caps_w(scenario, FAST, limits)))
    ]
    step_s.append(run_shared([(scenario, FAST)], limits, STEPS).step_s[SETTLED].mean())
    return [step_s[0] / other_s - 1 for other_s in step_s[1:]]


def three_jobs(seed: int) -> tuple[float, float, float]:
    """One job is in the tightest racks, one draws 450 W at most, and one can use all it gets."""
    base = Scenario(part=PARTS["h100"].with_elasticity(0.55), gpus=2 * RACK_GPUS)
    scenarios = [replace(base, seed=seed * 3 + job) for job in range(3)]
    scenarios[1] = replace(scenarios[1], reach=450 / 700)
    config = with_changes(FAST, min_budget_w=base.gpus * FLOOR_W_PER_GPU)
    limits = tree(6)
    shared = run_shared([(scenario, config) for scenario in scenarios], limits, STEPS)
    # Each job balances as well, within its even share of every rack.
    static_s = []
    for scenario, own_w in zip(scenarios, np.split(even_split_w(limits, 384), 3), strict=True):
        racks = [Limit(gpus, own_w[gpus].sum()) for gpus in np.split(np.arange(base.gpus), 2)]
        static_s.append(run_shared([(scenario, config)], racks, STEPS).step_s[SETTLED].mean())
    speed = 1 / shared.step_s[SETTLED].mean(axis=0)
    return (
        speed.sum() / (1 / np.array(static_s)).sum() - 1,
        (speed * static_s).min() - 1,
        shared.caps_w.min() / config.min_budget_w,
    )


def main() -> None:
    seeds = range(FIRST_SEED, FIRST_SEED + SEEDS)
    per_node, oracle, ours = np.array(in_parallel(one_job, seeds)).T
    table(
        f"64 nodes in 8 racks, against an even split, simulated, {SEEDS} clusters",
        ("", "Speed", "Of oracle", "Worst"),
        [
            [name, f"{g.mean():+.2%}", f"{(g / oracle).mean():.0%}", f"{(g / oracle).min():.0%}"]
            for name, g in (("adaptive, per node", per_node), ("tree", ours), ("oracle", oracle))
        ],
    )
    total, least, floor = np.array(in_parallel(three_jobs, seeds)).T
    table(
        f"Three jobs in 6 racks, against a static split, simulated, {SEEDS} clusters",
        ("Total throughput", "Worst", "Worst job's speed", "Least caps, over the job's floor"),
        [
            [
                f"{total.mean():+.2%}",
                f"{total.min():+.2%}",
                f"{least.min():+.2%}",
                f"{floor.min():.2f}",
            ]
        ],
    )
