"""The time that `Controller.observe` takes, with 64 marks and all telemetry."""

import time
from dataclasses import replace

import numpy as np

from benchmarks.common import realloc, table
from raypower.config import Config
from raypower.control import Controller
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.scenario import Scenario


def times_s(gpus: int, config: Config) -> np.ndarray:
    cluster = SimulatedCluster(Scenario(gpus=gpus))
    controller, times = Controller(config, cluster.gpus), []
    for _ in range(100):
        sample, _ = cluster.step(controller.caps_w)
        sample = replace(sample, marks_s=np.repeat(sample.marks_s, 4, axis=1))
        began_s = time.perf_counter()
        controller.observe(sample)
        times.append(time.perf_counter() - began_s)
    return np.array(times)


def main() -> None:
    rows = []
    for gpus in (1024, 4096, 16_384):
        both_s = [times_s(gpus, config) for config in (realloc(gpus), Config(mode="gpu-red"))]
        rows.append([gpus, *(f"{np.median(t) * 1e3:.1f} / {t.max() * 1e3:.1f} ms" for t in both_s)])
    table("Median / worst of 100 steps, measured", ("GPUs", "gpu-realloc", "gpu-red"), rows)
