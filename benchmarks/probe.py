"""What the probe costs the training thread, beside the paper's profiler, on a CPU."""

import gc
import json
import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.common import table
from raypower.probe.probe import Probe
from raypower.train.sender import Sender

CPU, LAYERS, ROUNDS, BLOCK_STEPS, LONG_STEPS = torch.device("cpu"), 32, 150, 10, 100_000


def stepper(layers: int, wrap=nn.parallel.DistributedDataParallel):
    """Tiny layers, so that the probe's cost stands out from the compute's noise."""
    blocks = (nn.TransformerEncoderLayer(8, 2, 8, dropout=0) for _ in range(layers))
    model = wrap(nn.Sequential(*blocks, nn.Linear(8, 8)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.ones(2, 1, 8)

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def profiled(step, path: Path) -> None:
    with torch.profiler.profile() as profile:
        step()
    profile.export_chrome_trace(str(path))
    json.loads(path.read_bytes())


def timed_s(step) -> float:
    began_s = time.perf_counter()
    step()
    return time.perf_counter() - began_s


def costs_s(folder: Path) -> tuple[float, float, float]:
    """Blocks with and without the probe take turns, on one model."""
    model, step = stepper(LAYERS)
    medians_s, seen = np.empty((2, ROUNDS)), []
    for turn in range(2 * ROUNDS):
        probed = bool((turn + turn // 2) % 2)
        with Probe(seen.append, print, CPU) if probed else nullcontext() as probe:
            if probe:
                probe.watch(model)
            times_s = [timed_s(step) for _ in range(BLOCK_STEPS)]
        medians_s[int(probed), turn // 2] = np.median(times_s[2:])
    assert len(seen) == ROUNDS * (BLOCK_STEPS - 1)
    plain_s = np.median(medians_s[0])
    sample_s = np.median(
        [timed_s(lambda: profiled(step, folder / "trace.json")) for _ in range(10)]
    )
    return plain_s, np.median(medians_s[1] - medians_s[0]), (sample_s - plain_s) / 10


def memory_mb() -> list[float]:
    def dead_agent(_batch):
        raise ConnectionError

    (_, step), sender, sizes = stepper(0), Sender(None, dead_agent), []
    sender.start()
    with Probe(sender.put, print, CPU):
        for number in range(1, LONG_STEPS + 1):
            step()
            if number in (LONG_STEPS // 10, LONG_STEPS):
                gc.collect()
                sizes.append(psutil.Process().memory_info().rss / 1e6)
    sender.close(0)
    return sizes


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        plain_s, probe_s, paper_s = costs_s(Path(folder))
    table(
        f"A {LAYERS}-layer model under DDP, measured on a CPU",
        ("Step with no probe", "The probe adds", "The paper's method adds", "Ratio"),
        [
            [
                *(f"{s * 1e3:.2f} ms" for s in (plain_s, probe_s, paper_s)),
                f"{paper_s / probe_s:.0f}×",
            ]
        ],
    )
    table(
        "Resident memory with the agent dead, measured",
        ("After 10,000 steps", "After 100,000"),
        [[f"{size:.1f} MB" for size in memory_mb()]],
    )
    dist.destroy_process_group()
