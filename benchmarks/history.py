"""The energy history of a large cluster's year: its size, and the time of a query and a write.

The jobs are simulated. The history, its file and the times are real.
"""

import heapq
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import FIRST_SEED, table
from raypower.report.history import queries
from raypower.report.history.entries import (
    IDLE,
    UNMANAGED,
    Batch,
    BudgetChange,
    JobEntry,
    LevelSample,
    SavingEntry,
    Use,
)
from raypower.report.history.retention import AGE_LIMITS_DAYS, DAY_S
from raypower.report.history.store import FILE, History

NODES = 1250
GPUS_PER_NODE = 8
NODES_PER_RACK = 16
RACKS = [f"rack-{index}" for index in range(-(-NODES // NODES_PER_RACK))]
JOBS = 100_000
TEAMS = 40
DAYS = 365
# 2026-01-01 UTC. The year ends just before a midnight, when the most detail is kept.
START_S = 1_767_225_600
END_S = START_S + DAYS * DAY_S - 600
# The number of nodes in a job, and how often it comes.
SIZES = {1: 50, 2: 20, 4: 15, 8: 8, 16: 5, 64: 2}
# The share of the time for which a node has a job.
LOAD = 0.85
WRITE_PERIOD_S = 10
NODE_PERIOD_S = 300
# India's half hour makes every local day cut a bucket of an hour.
ZONE = [(0.0, 19_800)]


class Job(NamedTuple):
    entry: JobEntry
    gpus_by_rack: dict[str, int]
    gpu_w: float


def make_jobs() -> list[Job]:
    """Each job takes the nodes that come free first, in whatever racks those are."""
    rng = random.Random(FIRST_SEED)
    sizes = rng.choices(list(SIZES), list(SIZES.values()), k=JOBS)
    mean_s = LOAD * NODES * (END_S - START_S) / sum(sizes)
    free = [(float(START_S), node) for node in range(NODES)]
    jobs = []
    for index, size in enumerate(sizes):
        taken = [heapq.heappop(free) for _ in range(size)]
        started_s = max(taken[-1][0], START_S + (END_S - START_S) * index / JOBS)
        ended_s = started_s + rng.expovariate(1 / mean_s)
        gpus_by_rack: dict[str, int] = {}
        for _, node in taken:
            heapq.heappush(free, (ended_s, node))
            rack = RACKS[node // NODES_PER_RACK]
            gpus_by_rack[rack] = gpus_by_rack.get(rack, 0) + GPUS_PER_NODE
        names = (f"{rng.getrandbits(48):012x}", f"run-{index}", f"team-{rng.randrange(TEAMS)}")
        terms = ("gpu-red", False, size * GPUS_PER_NODE, started_s, ended_s, "finished")
        jobs.append(Job(JobEntry(*names, *terms), gpus_by_rack, rng.uniform(400, 650)))
    return jobs


def batch_of(jobs: list[Job], start_s: float, end_s: float, has_nodes: bool = True) -> Batch:
    """All that happened in a span. Every rack also has some idle and some unmanaged GPUs."""
    rng = random.Random(start_s)
    batch = Batch(meters=rng.randbytes(100 * NODES * GPUS_PER_NODE))

    def use(user: str, rack: str, from_s: float, to_s: float, gpus: float, gpu_w: float) -> None:
        gpu_s = gpus * (to_s - from_s)
        batch.uses.append(Use(user, rack, False, from_s, to_s, gpu_s, gpu_s * gpu_w))

    def sample(level: str, host: str | None, from_s: float, nodes: int) -> None:
        watts = (rng.uniform(4000, 5600) * nodes for _ in range(3))
        batch.levels.append(LevelSample(level, host, False, from_s, end_s, *watts))

    for entry, gpus_by_rack, gpu_w in jobs:
        assert entry.ended_s
        if entry.started_s < end_s and entry.ended_s > start_s:
            to_s = min(end_s, entry.ended_s)
            is_over = entry.ended_s <= end_s
            batch.jobs.append(entry if is_over else entry._replace(ended_s=None, outcome=None))
            saved_j = 0.04 * gpu_w * entry.gpus * (to_s - entry.started_s)
            batch.savings.append(SavingEntry(entry.id, 1, saved_j, 0.7 * saved_j, 1.3 * saved_j))
            for rack, gpus in gpus_by_rack.items():
                use(entry.id, rack, max(start_s, entry.started_s), to_s, gpus, gpu_w)
    sample("cluster", None, start_s, NODES)
    for rack in RACKS:
        use(IDLE, rack, start_s, end_s, rng.uniform(8, 16), rng.uniform(60, 80))
        use(UNMANAGED, rack, start_s, end_s, rng.uniform(4, 10), rng.uniform(200, 500))
        sample(f"group:{rack}", None, start_s, NODES_PER_RACK)
    for node in range(NODES if has_nodes else 0):
        sample(f"node:{node:056x}", f"host-{node}", min(start_s, end_s - NODE_PERIOD_S), 1)
    return batch


def days_of(jobs: list[Job], has_nodes: bool = True) -> Iterator[tuple[float, Batch]]:
    """A batch for each day. It fills the same buckets as that day's 8,640 batches would."""
    for day_s in range(START_S, END_S, DAY_S):
        batch = batch_of(jobs, day_s, min(day_s + DAY_S, END_S), has_nodes)
        changes_s = range(day_s, day_s + DAY_S, DAY_S // 10)
        batch.changes = [BudgetChange(t, "cluster", "5 MW -> 4 MW", "budget") for t in changes_s]
        yield day_s, batch


def fill(history: History, jobs: list[Job]) -> tuple[float, list[float]]:
    """Returns the energy written, and the time of each call of `thin` that had work.

    To write every day by the minute and then delete that would take an hour. So the clock is set
    to the day before the last, and each day gets the detail that it would then still have.
    The last day's thinning is real, in every age class.
    """
    history.thin(END_S - DAY_S)
    written_j = 0.0
    thins_s = []
    for day_s, batch in days_of(jobs):
        while day_s + DAY_S > END_S:
            began_s = time.perf_counter()
            if not history.thin(END_S):
                break
            thins_s.append(time.perf_counter() - began_s)
        history.write(batch)
        written_j += sum(use.energy_j for use in batch.uses)
    return written_j, thins_s


def lasting_size_mb(jobs: list[Job]) -> float:
    """What is left of the year once all of its detail has gone."""
    with tempfile.TemporaryDirectory() as name:
        history = History(Path(name))
        history.thin(END_S + (AGE_LIMITS_DAYS[-1] + 1) * DAY_S)
        for _, batch in days_of(jobs, has_nodes=False):
            history.write(batch)
        return Path(name, FILE).stat().st_size / 1e6


def time_queries(folder: Path) -> Iterator[list[str]]:
    months = {"The latest": 0, "Two months before": 60, "Ten months before": 300}
    for name, days_ago in months.items():
        until_s = END_S - days_ago * DAY_S - 12_345
        cells = [name]
        for by in queries.BY:
            began_s = time.perf_counter()
            result = queries.energy(folder, until_s - 31 * DAY_S, until_s, by, ZONE)
            json.dumps(result)
            cells.append(f"{time.perf_counter() - began_s:.2f} s, {len(result['rows']):,} rows")
        yield [*cells, f"{result['resolution_s']:,} s"]


def time_writes(history: History, jobs: list[Job], has_nodes: bool) -> str:
    writes_s = []
    for start_s in range(END_S, END_S + 20 * WRITE_PERIOD_S, WRITE_PERIOD_S):
        batch = batch_of(jobs, start_s, start_s + WRITE_PERIOD_S, has_nodes)
        began_s = time.perf_counter()
        history.write(batch)
        writes_s.append(time.perf_counter() - began_s)
    rows = f"{len(batch.uses):,} uses and {len(batch.levels):,} levels"
    return f"{statistics.median(writes_s) * 1e3:.0f} ms, for {rows}"


def main() -> None:
    jobs = make_jobs()
    begun = [job for job in jobs if job.entry.started_s < END_S]
    spanning = sum(len(job.gpus_by_rack) > 1 for job in begun) / len(begun)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        history = History(folder)
        written_j, thins_s = fill(history, jobs)
        size_mb = (folder / FILE).stat().st_size / 1e6
        began_s = time.perf_counter()
        year = queries.energy(folder, None, None, "team")
        year_s = time.perf_counter() - began_s
        table(
            "The query of a month, with its JSON. Measured, on simulated jobs.",
            ["Month", *(f"By {by}" for by in queries.BY), "Resolution"],
            time_queries(folder),
        )
        table(
            f"A year of {NODES * GPUS_PER_NODE:,} GPUs in {len(RACKS)} racks, and {len(begun):,} "
            f"jobs, of which {spanning:.0%} span racks. It is written a day at a time, and days "
            f"lose detail after {', '.join(map(str, AGE_LIMITS_DAYS))} days.",
            ["Figure", "Measured"],
            [
                ["The file", f"{size_mb:.0f} MB"],
                ["What is kept of it for good", f"{lasting_size_mb(jobs):.0f} MB"],
                [
                    "The year's total, over that written",
                    f"{year['energy_kwh'] * 3.6e6 / written_j:.9f}",
                ],
                ["The query of the year, by team", f"{year_s:.1f} s"],
                ["A write of 10 s, median", time_writes(history, jobs, has_nodes=False)],
                ["The same with the nodes", time_writes(history, jobs, has_nodes=True)],
                [
                    "A day's thinning",
                    f"{len(thins_s)} calls, of {max(thins_s) * 1e3:.0f} ms at most",
                ],
            ],
        )
