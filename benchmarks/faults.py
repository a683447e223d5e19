"""The fault model of the tests, for two million events."""

import functools
import logging

from benchmarks.common import FIRST_SEED, in_parallel, table
from tests.faults import survive

RUNS, EVENTS = 400, 5000


def main() -> None:
    logging.disable()  # The keepers report every fault.
    seeds = range(FIRST_SEED, FIRST_SEED + RUNS)
    writes = in_parallel(functools.partial(survive, events=EVENTS), seeds)
    table(
        "Simulated. It stops at the first broken budget, or run in which control does not resume",
        ("Runs", "Events", "Writes checked"),
        [[RUNS, f"{RUNS * EVENTS:,}", f"{sum(writes):,}"]],
    )
