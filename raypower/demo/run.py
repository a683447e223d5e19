"""Runs the demo, and compares the job before and after its caps moved."""

import json
import subprocess
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from statistics import fmean
from typing import Any

from raypower.config import Config, Mode
from raypower.demo.local_cluster import ClusterError, LocalCluster, local_cluster, tail
from raypower.sim.gpu import MAX_CAP_W

NODES = 2
GPUS_PER_NODE = 2
STEPS = 220

_WARMUP_STEPS = 65
# The first steps warm the GPUs, and a job's figures are medians over 30 steps.
_BEFORE_STEPS = range(45, _WARMUP_STEPS)
_TUNED_STEPS = range(_WARMUP_STEPS + 15, STEPS - 1)
_AFTER_STATES, _MEMORY_STEPS = 15, 35
_BUDGET_PER_GPU_W = 600

Job = dict[str, Any]


def run_demo(mode: Mode, on_state: Callable[[Job], None]) -> dict[str, Any]:
    """Train once under `mode`, showing each state of the job to `on_state`. Returns the result."""
    config = _config(mode)
    history = []
    with (
        # A worker takes one CPU, and a simulated GPU of the node that it lands on.
        local_cluster(nodes=[{}] * NODES, cpus_per_node=GPUS_PER_NODE) as cluster,
        closing(_train(cluster, config)) as states,
    ):
        for job in states:
            on_state(job)
            history.append(job)
        # Asked of the devices themselves, and not of raypower.
        caps_w = [gpu.cap_w() for gpu in cluster.simulated_gpus()]
    return {
        "simulated": history[-1]["simulated"],
        "mode": mode,
        "budget_w": config.budget_w,
        **compare(history),
        "restored": caps_w == [MAX_CAP_W] * NODES * GPUS_PER_NODE,
    }


def compare(history: list[Job]) -> dict[str, Any]:
    """The job's means late in its warm-up and at its end, and the changes between the two."""
    tuned = _during(history, _TUNED_STEPS)
    tuned = [job for job in tuned if not _shows_baseline(job)] or tuned
    before, after = _means(_during(history, _BEFORE_STEPS)), _means(tuned[-_AFTER_STATES:])
    clocks_mhz = [gpu["clock_mhz"] for gpu in before["gpus"]]
    return {
        "clock_spread": max(clocks_mhz) / min(clocks_mhz) - 1,
        "power_change": after["power_w"] / before["power_w"] - 1,
        "throughput_change": before["step_s"] / after["step_s"] - 1,
        "before": before,
        "after": after,
    }


def _config(mode: Mode) -> Config:
    return Config(
        name="demo",
        mode=mode,
        devices="simulated",
        require_control=True,
        budget_w=_BUDGET_PER_GPU_W * NODES * GPUS_PER_NODE if mode == "gpu-realloc" else None,
        warmup_steps=_WARMUP_STEPS,
    )


def _train(cluster: LocalCluster, config: Config) -> Generator[Job, None, None]:
    arguments = [str(NODES * GPUS_PER_NODE), str(STEPS), config.model_dump_json(exclude_unset=True)]
    with (
        (cluster.folder / "driver.log").open("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", "raypower.demo.driver", *arguments],
            env=cluster.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as driver,
    ):
        assert driver.stdout
        try:
            yield from map(json.loads, driver.stdout)
            if driver.wait():
                raise ClusterError(f"the demo's training job failed:\n{tail(log)}")
        finally:
            driver.kill()


def _during(history: list[Job], steps: range) -> list[Job]:
    jobs = [job for job in history if job["step"] is not None and job["step"] in steps]
    if not jobs:
        raise ClusterError(f"no state was seen from step {steps[0]} to {steps[-1]}")
    return jobs


def _shows_baseline(job: Job) -> bool:
    """`gpu-red` goes back to the first caps for a while when the machine's speed changes."""
    turns = [decision for decision in job["decisions"] if "baseline" in decision["reason"]]
    return bool(turns) and (
        turns[-1]["reason"].startswith("measuring")
        or job["step"] < turns[-1]["step"] + _MEMORY_STEPS
    )


def _means(jobs: list[Job]) -> dict[str, Any]:
    gpus = [
        {key: seen[0][key] for key in ("rank", "id", "node")}
        | {
            key: fmean(gpu[key] for gpu in seen)
            for key in ("cap_w", "power_w", "clock_mhz", "lead_s")
        }
        for seen in zip(*(job["gpus"] for job in jobs), strict=True)
    ]
    return {
        "step_s": fmean(job["step_s"] for job in jobs),
        "power_w": sum(gpu["power_w"] for gpu in gpus),
        "gpus": gpus,
    }
