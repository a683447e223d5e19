"""What the probe costs the training thread, beside the paper's profiler, on a CPU."""

import gc
import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.common import table
from raypower.probe.probe import Probe
from raypower.probe.timeline import Timing
from raypower.train.sender import Sender

CPU = torch.device("cpu")
LAYERS = 32
ROUNDS = 60
# A new probe finds the model in these, and drops the hooks that it does not need.
FIRST_STEPS = 4
BLOCK_STEPS = 8
LONG_STEPS = 100_000
# The paper's method profiles one step in this many.
PROFILED_EVERY = 10

Step = Callable[[], None]


def sharded(model: nn.Sequential) -> nn.Module:
    mesh = init_device_mesh("cpu", (1,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


STACKS = {"DDP": nn.parallel.DistributedDataParallel, "FSDP2": sharded}


def stepper(layers: int, stack: str = "DDP") -> Step:
    """Tiny layers, so that the probe's cost stands out from the compute's noise."""
    blocks = (nn.TransformerEncoderLayer(8, 2, 8, dropout=0) for _ in range(layers))
    model = STACKS[stack](nn.Sequential(*blocks, nn.Linear(8, 8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batch = torch.ones(2, 1, 8)

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def profiled(step: Step, path: Path) -> None:
    with torch.profiler.profile() as profile:
        step()
    profile.export_chrome_trace(str(path))
    json.loads(path.read_bytes())


def timed_s(step: Step) -> float:
    began_s = time.perf_counter()
    step()
    return time.perf_counter() - began_s


def costs_s(stack: str, folder: Path) -> tuple[float, float, float]:
    """Blocks with and without the probe take turns, on one model."""
    step = stepper(LAYERS, stack)
    medians_s = np.empty((2, ROUNDS))
    for turn in range(2 * ROUNDS):
        probed = bool((turn + turn // 2) % 2)
        seen: list[Timing] = []
        with Probe(seen.append, print, CPU) if probed else nullcontext():
            times_s = [timed_s(step) for _ in range(FIRST_STEPS + BLOCK_STEPS)]
        medians_s[int(probed), turn // 2] = np.median(times_s[FIRST_STEPS:])
        marked = sum(timing.number > FIRST_STEPS and bool(timing.marks_s) for timing in seen)
        assert marked == (BLOCK_STEPS if probed else 0)
    plain_s = np.median(medians_s[0])
    sample_s = np.median(
        [timed_s(lambda: profiled(step, folder / "trace.json")) for _ in range(10)]
    )
    return plain_s, np.median(medians_s[1] - medians_s[0]), (sample_s - plain_s) / PROFILED_EVERY


def cost_row(stack: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        plain_s, probe_s, paper_s = costs_s(stack, Path(folder))
    times = [f"{time_s * 1e3:.2f} ms" for time_s in (plain_s, probe_s, paper_s)]
    return [stack, *times, f"{paper_s / probe_s:.0f}×" if probe_s > 0 else "lost in the noise"]


def memory_mb() -> list[float]:
    def dead_agent(_batch):
        raise ConnectionError

    step = stepper(0)
    sender = Sender(None, dead_agent)
    sizes = []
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
    table(
        f"A {LAYERS}-layer model, measured on a CPU",
        ("Stack", "Step with no probe", "The probe adds", "The paper's method adds", "Ratio"),
        [cost_row(stack) for stack in STACKS],
    )
    table(
        "Resident memory with the agent dead, measured",
        (f"After {LONG_STEPS // 10:,} steps", f"After {LONG_STEPS:,}"),
        [[f"{size:.1f} MB" for size in memory_mb()]],
    )
    dist.destroy_process_group()
