"""Tensor- and pipeline-parallel jobs on simulated clusters, against an oracle of fixed caps."""

import itertools
from dataclasses import replace

import numpy as np

from benchmarks.common import FIRST_SEED, fixed, in_parallel, table
from raypower.config import Config
from raypower.control.bounds import Bounds
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.hybrid_oracle import HybridOracle
from raypower.sim.oracle import best_caps_w
from raypower.sim.parts import PARTS
from raypower.sim.run import Trace, run, uniform
from raypower.sim.scenario import Scenario

STEPS = 1000
SETTLED = slice(600, STEPS)
WINDOW_STEPS = 20
BOUND = 0.005
BUDGET_SHARE = 0.8
LEAST_GAIN = 0.001
STAGES = (1, 2, 4, 8)
MICROBATCHES = (4, 8, 32, 128)
IMBALANCES = (1.0, 1.2, 1.6)
# (tensor size, replicas), taken in turn. With 8 stages the last has 1,024 GPUs.
SHAPES = ((1, 1), (2, 2), (8, 1), (4, 4), (8, 16))
PART_NAMES = ("h100", "a100", "h100", "mi300x", "h100", "v100", "h100")
VARIANTS = {
    "GPipe": {"schedule": "gpipe"},
    "Interleaved": {"schedule": "interleaved"},
    "Zero-bubble": {"schedule": "zero-bubble"},
    "Caps by heartbeat, 0.5 s steps": {"cap_delay_steps": None, "step_s": 0.5},
    "A job that draws 75% of its cap": {"reach": 0.75},
    "2% of jitter": {"jitter": 0.02},
    "Microbatches that vary by 10%": {"length_jitter": 0.1},
}


def scenario(seed: int, stages: int, microbatches: int, imbalance: float) -> Scenario:
    """Any stage may be the heaviest. The others are drawn between the lightest and halfway."""
    random = np.random.default_rng(seed)
    tensor, replicas = SHAPES[seed % len(SHAPES)]
    if stages == 1:
        tensor = max(tensor, 4)
    loads = random.uniform(1, (1 + imbalance) / 2, stages)
    loads[:2] = (imbalance, 1.0)[:stages]
    return Scenario(
        part=PARTS[PART_NAMES[seed % len(PART_NAMES)]],
        gpus=stages * tensor * replicas,
        tensor=tensor,
        stages=stages,
        microbatches=microbatches,
        stage_loads=tuple(random.permutation(loads).tolist()),
        step_s=4.0,
        seed=seed,
    )


def main_jobs(first_seed: int) -> list[Scenario]:
    cases = itertools.product(STAGES, MICROBATCHES, IMBALANCES)
    # One stage has no imbalance.
    cases = [case for case in cases if case[0] > 1 or case[2] == 1]
    return [scenario(first_seed + number, *case) for number, case in enumerate(cases)]


def variant_jobs(first_seed: int, changes: dict) -> list[Scenario]:
    cases = ((2, 8, 1.6), (4, 8, 1.2), (4, 32, 1.2), (8, 32, 1.6))
    return [replace(scenario(first_seed + n, *case), **changes) for n, case in enumerate(cases)]


def worst_window(trace: Trace, base: Trace) -> float:
    sums_s = (np.convolve(one.step_s, np.ones(WINDOW_STEPS), "valid") for one in (trace, base))
    return float((next(sums_s) / next(sums_s)).max() - 1)


def compare(job: Scenario) -> dict[str, float]:
    config = Config(mode="gpu-red", max_slowdown=BOUND)
    cluster = SimulatedCluster(job)
    base = run(job, config, STEPS, uniform)
    ours = run(job, config, STEPS)
    best = run(job, config, STEPS, fixed(best_caps_w(job, config)))
    oracle = HybridOracle(cluster, Bounds(config, cluster.gpus), base.last_caps_w)
    common = run(job, config, STEPS, fixed(oracle.common_cap_w(BOUND)))
    result = {
        "saved": -ours.energy_change(base, SETTLED),
        "best saved": -best.energy_change(base, SETTLED),
        "common saved": -common.energy_change(base, SETTLED),
        "slowdown": base.speed_change(ours, SETTLED),
        "window": worst_window(ours, base),
    }
    config = Config(mode="gpu-realloc", budget_w=BUDGET_SHARE * job.part.max_w * job.gpus)
    base = run(job, config, STEPS, uniform)
    ours = run(job, config, STEPS)
    best = run(job, config, STEPS, fixed(best_caps_w(job, config)))
    return result | {
        "speed": ours.speed_change(base, SETTLED),
        "best speed": best.speed_change(base, SETTLED),
        "budget window": worst_window(ours, base),
    }


def shares(gain: np.ndarray, best: np.ndarray) -> str:
    """A job in which even the oracle gains next to nothing has no share, and is shown apart.

    The oracle can stop at a local optimum, so beating it counts as 100% and no more.
    """
    has_gain = best >= LEAST_GAIN
    share = np.minimum(gain[has_gain] / best[has_gain], 1.0)
    parts = [f"{share.mean():.0%} / {share.min():.0%}"] if share.size else []
    if not has_gain.all():
        parts.append(
            f"{(~has_gain).sum()} with none to gain, at worst {gain[~has_gain].min():+.1%}"
        )
    return "; ".join(parts)


def report(groups: dict[str, list[dict[str, float]]]) -> None:
    saving = []
    hastening = []
    for name, results in groups.items():
        of = {key: np.array([result[key] for result in results]) for key in results[0]}
        saving.append(
            [
                f"{name} ({len(results)})",
                *(f"{of[key].mean():.1%}" for key in ("saved", "best saved", "common saved")),
                shares(of["saved"], of["best saved"]),
                f"{of['slowdown'].mean():.2%} / {of['slowdown'].max():.2%}",
                f"{of['window'].max():.2%}",
            ]
        )
        hastening.append(
            [
                f"{name} ({len(results)})",
                *(f"{of[key].mean():.1%}" for key in ("speed", "best speed")),
                shares(of["speed"], of["best speed"]),
                f"{of['budget window'].max():.2%}",
            ]
        )
    share = "Of oracle, mean / worst"
    window = f"Worst {WINDOW_STEPS} steps"
    table(
        f"`gpu-red` at {BOUND:.1%}, simulated",
        ("Jobs", "Energy saved", "Oracle", "Common cap", share, "Slowdown, mean / worst", window),
        saving,
    )
    table(
        f"`gpu-realloc` at {BUDGET_SHARE:.0%} of the ceilings, against one common cap, simulated",
        ("Jobs", "Speed", "Oracle", share, window),
        hastening,
    )


def main() -> None:
    jobs = main_jobs(FIRST_SEED)
    results = in_parallel(compare, jobs)
    groups = {"All with 1F1B": results}
    pairs = list(zip(jobs, results, strict=True))
    groups["One stage"] = [result for job, result in pairs if job.stages == 1]
    for count in MICROBATCHES:
        own = [result for job, result in pairs if job.stages > 1 and job.microbatches == count]
        groups[f"{count} microbatches"] = own
    groups["1,024 GPUs"] = [result for job, result in pairs if job.gpus == 1024]
    for number, (name, changes) in enumerate(VARIANTS.items(), 1):
        groups[name] = in_parallel(compare, variant_jobs(FIRST_SEED + 101 * number, changes))
    report(groups)
