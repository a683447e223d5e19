"""What the benchmarks share: seeds, a pool, and Markdown tables."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from raypower.arrays import Floats
from raypower.config import Config
from raypower.sim.run import Fixed, MakeTuner

# The policy was tuned on seeds under 2,000.
FIRST_SEED = 2000
BUDGET_PER_GPU_W = 560


def realloc(gpus: int, **settings: Any) -> Config:
    return Config(mode="gpu-realloc", budget_w=BUDGET_PER_GPU_W * gpus, **settings)


def fixed(caps_w: Floats) -> MakeTuner:
    return lambda _config, _gpus: Fixed(caps_w)


def in_parallel(function: Callable[[Any], Any], cases: Iterable[Any]) -> list[Any]:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(function, cases))


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"{title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
