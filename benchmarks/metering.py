"""The energy history against the simulated GPUs' own counters, under random faults."""

import functools

import numpy as np

from benchmarks.common import FIRST_SEED, in_parallel, table
from tests.system.energy import account

RUNS, EVENTS = 40, 100


def main() -> None:
    rows = []
    for title, has_reloads in (("Restarts and gaps", False), ("And counters that reset", True)):
        run = functools.partial(account, events=EVENTS, has_reloads=has_reloads)
        outcomes = in_parallel(run, range(FIRST_SEED, FIRST_SEED + RUNS))
        errors = np.abs([outcome.error for outcome in outcomes])
        misplaced = [outcome.misplaced for outcome in outcomes]
        rows.append(
            [
                title,
                f"{np.median(errors):.2%} / {errors.max():.2%}",
                f"{(errors <= 0.01).sum()} of {RUNS}",
                f"{np.median(misplaced):.1%} / {max(misplaced):.1%}",
                f"{np.mean([outcome.estimated for outcome in outcomes]):.1%}",
            ]
        )
    table(
        f"{RUNS} runs of {EVENTS} events on 8 GPUs, simulated",
        (
            "Faults",
            "Error of the total, median / worst",
            "Within 1%",
            "Charged to the wrong user, median / worst",
            "Marked as estimated",
        ),
        rows,
    )
