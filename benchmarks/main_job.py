"""The Hugging Face example through `ray job submit`, on real Ray and two simulated GPUs."""

import itertools
from typing import Any

from benchmarks.common import table
from raypower.demo.local_cluster import local_cluster
from tests.on_ray.conftest import Ray
from tests.on_ray.main_job import MODES, STACKS, train

STEPS = 1200
# Long enough for the simulated GPUs, whose temperatures settle in seconds.
BLOCK_S = 8


def interval(change: dict[str, Any]) -> str:
    return f"{change['change']:+.1%} ({change['low']:+.1%} to {change['high']:+.1%})"


def measure(hot: bool) -> None:
    rows = []
    with local_cluster(nodes=[{}, {}], cpus_per_node=1, dashboard=True) as cluster:
        ray = Ray(cluster)
        if hot:
            ray.run(*ray.command("hot_gpu"))
        for stack, mode in itertools.product(STACKS, MODES):
            proof = train(ray, stack, mode, STEPS, prove=True, proof_block_s=BLOCK_S)["proof"]
            changes = [interval(proof[name]) for name in ("speed", "energy")]
            restored = "yes" if ray.caps_w() == [700, 700] else "NO"
            rows.append([stack, f"`{mode}`", *changes, proof["pairs"], restored])
    gpus = "one of them badly cooled" if hot else "as they come"
    table(
        f"A causal language model on two simulated GPUs, {gpus}, by its proof",
        ("Stack", "Mode", "Speed", "Energy a step", "Pairs", "Caps back"),
        rows,
    )


def main() -> None:
    measure(hot=True)
    measure(hot=False)
