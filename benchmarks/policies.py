"""Every policy and peer on the same simulated clusters, against an oracle."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from benchmarks.common import FIRST_SEED, fixed, in_parallel, realloc, table
from raypower.config import Config, with_changes
from raypower.sim.oracle import best_caps_w
from raypower.sim.parts import PARTS
from raypower.sim.peers import Geopm, PerNode, Zeus
from raypower.sim.run import Trace, run, uniform
from raypower.sim.scenario import Scenario

STEPS = 1600
# Zeus's sweep ends at step 1,100.
SETTLED = slice(1100, STEPS)
WARMUP = Config().warmup_steps
LOW_JITTER = 0.003
BOUNDS = (0.005, 0.05)
# (GPUs, elasticities, seeds for each case)
SIZES = ((8, (0.2, 0.55, 0.9), 3), (64, (0.2, 0.55, 0.9), 1), (1024, (0.2, 0.9), 1))
# The best of strides from 8 to 32 W and margins from 0.25% to 2%, on the tuning seeds.
TUNED_GEOPM = functools.partial(Geopm, stride_w=16.0, margin=0.0025)

Results = dict[str, dict[str, float]]


def scenarios() -> list[Scenario]:
    cases = [
        (gpus, *case)
        for gpus, elasticities, seeds in SIZES
        for case in itertools.product(
            elasticities, ("ddp", "fsdp"), (LOW_JITTER, 0.02), range(seeds)
        )
    ]
    return [
        Scenario(
            part=PARTS["h100"].with_elasticity(elasticity),
            gpus=gpus,
            parallel=parallel,
            jitter=jitter,
            uneven=(0.0, 0.005, 0.01)[number % 3],
            seed=FIRST_SEED + number,
        )
        for number, (gpus, elasticity, parallel, jitter, _) in enumerate(cases)
    ][::-1]


def unbounded(scenario: Scenario, config: Config) -> dict[str, Trace]:
    """The peers that take no bound on slowdown."""
    paper = with_changes(config, policy="lit-silicon")
    return {
        "paper, per node": run(scenario, paper, STEPS, PerNode),
        "paper, job-wide": run(scenario, paper, STEPS),
        "GEOPM, stock": run(scenario, config, STEPS, Geopm),
        "GEOPM, tuned": run(scenario, config, STEPS, TUNED_GEOPM),
    }


def ours(scenario: Scenario, config: Config) -> dict[str, Trace]:
    return {
        "adaptive": run(scenario, config, STEPS),
        "adaptive, heartbeats": run(replace(scenario, cap_delay_steps=None), config, STEPS),
        "oracle": run(scenario, config, STEPS, fixed(best_caps_w(scenario, config))),
    }


def steps_to_reach(trace: Trace, base: Trace, oracle: Trace) -> float:
    """From the warm-up's end to the end of the first 10 steps with 90% of the oracle's gain."""
    for end in range(WARMUP + 10, STEPS):
        steps = slice(end - 10, end)
        if trace.speed_change(base, steps) >= 0.9 * oracle.speed_change(base, steps):
            return end - WARMUP
    return np.inf


def compare(scenario: Scenario) -> list[Results]:
    config = realloc(scenario.gpus)
    base = run(scenario, config, STEPS, uniform)
    traces = unbounded(scenario, config) | ours(scenario, config)
    results = [
        {
            name: {
                "gain": trace.speed_change(base, SETTLED),
                "steps": steps_to_reach(trace, base, traces["oracle"]),
            }
            for name, trace in traces.items()
        }
    ]
    config = Config(mode="gpu-red")
    base, peers = run(scenario, config, STEPS, uniform), unbounded(scenario, config)
    for bound in BOUNDS:
        config = with_changes(config, max_slowdown=bound)
        traces = peers | {"Zeus": run(scenario, config, STEPS, Zeus)} | ours(scenario, config)
        results.append(
            {
                name: {
                    "gain": -trace.energy_change(base, SETTLED),
                    "slowdown": base.speed_change(trace, SETTLED),
                }
                for name, trace in traces.items()
            }
        )
    return results


def column(results: list[Results], name: str, key: str) -> np.ndarray:
    return np.array([result[name][key] for result in results])


def shares(results: list[Results], name: str) -> list[str]:
    gain, best = column(results, name, "gain"), column(results, "oracle", "gain")
    share = gain / best
    return [name, f"{gain.mean():.2%}", f"{share.mean():.0%}", f"{share.min():.0%}"]


def main() -> None:
    cases = scenarios()
    fast, *thrifty = map(list, zip(*in_parallel(compare, cases), strict=True))
    calm = np.array([case.jitter == LOW_JITTER for case in cases])
    best, rows = column(fast, "oracle", "gain"), []
    for name in fast[0]:
        gain, steps = column(fast, name, "gain"), column(fast, name, "steps")[calm]
        met = (gain >= 0.95 * best) | (gain >= best - 0.002)
        times = [f"{s:.0f}" if s < np.inf else "never" for s in (np.median(steps), steps.max())]
        rows.append([*shares(fast, name), met.sum(), *(["", ""] if name == "oracle" else times)])
    table(
        f"`gpu-realloc` against uniform caps, simulated, {len(cases)} clusters",
        ("", "Speed", "Of oracle", "Worst", "At 95%", "Steps to 90%", "Worst"),
        rows,
    )
    for bound, results in zip(BOUNDS, thrifty, strict=True):
        best, rows = column(results, "oracle", "gain"), []
        for name in results[0]:
            slow, gain = column(results, name, "slowdown"), column(results, name, "gain")
            counts = (gain >= 0.85 * best).sum(), (slow <= bound + 0.002).sum()
            slows = f"{slow.mean():.2%}", f"{slow.max():.2%}"
            rows.append([*shares(results, name), counts[0], *slows, counts[1]])
        table(
            f"`gpu-red` at {bound:.1%} against uniform caps, simulated, {len(cases)} clusters",
            ("", "Energy saved", "Of oracle", "Worst", "At 85%", "Slowdown", "Worst", "In bound"),
            rows,
        )
