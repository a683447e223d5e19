"""The two fault models of the tests, for two million events or more each."""

import functools
import logging

from benchmarks.common import FIRST_SEED, in_parallel, table
from tests import faults
from tests.system import events

LEDGER_RUNS, LEDGER_EVENTS = 400, 5000
SYSTEM_RUNS, SYSTEM_EVENTS = 2000, 80


def main() -> None:
    logging.disable()  # The keepers report every fault.
    seeds = range(FIRST_SEED, FIRST_SEED + LEDGER_RUNS)
    writes = in_parallel(functools.partial(faults.survive, events=LEDGER_EVENTS), seeds)
    table(
        "The ledger and keepers, simulated. It stops at the first broken budget",
        ("Runs", "Events", "Writes checked"),
        [[LEDGER_RUNS, f"{LEDGER_RUNS * LEDGER_EVENTS:,}", f"{sum(writes):,}"]],
    )
    seeds = range(FIRST_SEED, FIRST_SEED + SYSTEM_RUNS)
    tallies = in_parallel(functools.partial(events.survive, events=SYSTEM_EVENTS), seeds)
    total = events.Tally(*map(sum, zip(*tallies, strict=True)))
    counts = (SYSTEM_RUNS, total.events + total.turns, total.events, *total[2:])
    table(
        "The whole system, simulated. It stops at the first promise that does not hold",
        ("Runs", "Events", "Of those, faults and commands", "Writes", '"In force"', '"Restored"'),
        [[f"{count:,}" for count in counts]],
    )
