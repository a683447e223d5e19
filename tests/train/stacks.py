"""`stacks.py RANK FOLDER`: one of two gloo ranks, which trains with each stack in turn.

Rank 1's layers take 5% longer, or its loader is slow. Each rank's clock is seconds off the other's.
"""

import functools
import pickle
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from raypower.train import clocks
from raypower.train.probe import Probe

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
STEPS, LAYER_S, CPU = 28, 0.04, torch.device("cpu")
slowed = True


@torch.library.custom_op("stacks::work", mutates_args=())
def work(inputs: torch.Tensor) -> torch.Tensor:
    time.sleep(LAYER_S * (1 + 0.05 * RANK * slowed))
    return inputs.clone()


work.register_fake(torch.empty_like)
work.register_autograd(lambda _, gradient: gradient)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, inputs):
        return work(self.linear(inputs))


class Network(nn.Module):
    def __init__(self, call=lambda layer, inputs: layer(inputs)):
        super().__init__()
        self.first, self.layers, self.call = (
            nn.Linear(4, 4),
            nn.ModuleList([Layer(), Layer()]),
            call,
        )

    def forward(self, inputs):
        return functools.reduce(
            lambda x, layer: self.call(layer, x), self.layers, self.first(inputs)
        )


def train(model, passes=1, optimizers=1, scaled=False, loader_s=0.0):
    parameters = list(model.parameters())
    steppers = [torch.optim.SGD(parameters[i::optimizers], lr=0.01) for i in range(optimizers)]
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for step in range(STEPS):
        time.sleep(loader_s * RANK)
        for index in range(passes):
            with model.no_sync() if index < passes - 1 else nullcontext():
                overflow = float("inf") if scaled and step % 7 == 0 else 1.0
                scaler.scale(model(torch.ones(2, 4)).sum() * overflow).backward()
        for optimizer in steppers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()


def fsdp2(model, wrap=lambda layer: layer):
    for index, layer in enumerate(model.layers):
        model.layers[index] = fully_shard(wrap(layer))
    return fully_shard(model)


def fsdp1():
    model, wrap = Network(), functools.partial(FullyShardedDataParallel, device_id=CPU)
    model.layers = nn.ModuleList(map(wrap, model.layers))
    train(wrap(model))


def slow_loader(model):
    global slowed
    slowed = False
    train(model, loader_s=0.005)
    slowed = True


def tensor_parallel():
    model = Network()
    parallelize_module(model.first, init_device_mesh("cpu", (2,)), ColwiseParallel())
    return model


def context_parallel():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "cp"))
    return fully_shard(Network(), mesh=mesh._flatten("all"))


def pipeline_stage():
    return DistributedDataParallel(Network(), process_group=dist.new_subgroups(1)[0])


def ddp(**options):
    return DistributedDataParallel(Network(**options))


compile_ = functools.partial(torch.compile, backend="aot_eager")
STACKS = {
    "ddp": lambda: train(ddp()),
    "fsdp1": fsdp1,
    "fsdp2": lambda: train(fsdp2(Network())),
    "accumulation": lambda: train(ddp(), passes=2),
    "reentrant checkpoints": lambda: train(
        ddp(call=functools.partial(checkpoint, use_reentrant=True))
    ),
    "fsdp2 checkpoints": lambda: train(
        fsdp2(Network(functools.partial(checkpoint, use_reentrant=False)))
    ),
    "two optimizers": lambda: train(ddp(), optimizers=2),
    "gradient scaler": lambda: train(ddp(), scaled=True),
    "compiled layers": lambda: train(fsdp2(Network(), compile_)),
    "compiled ddp": lambda: train(compile_(ddp())),
    "compiled fsdp2": lambda: train(compile_(fsdp2(Network()))),
    "ddp loader": lambda: slow_loader(ddp()),
    "fsdp2 loader": lambda: slow_loader(fsdp2(Network())),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    clocks.time = SimpleNamespace(monotonic=lambda: time.monotonic() + 7.3 * RANK)
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=2)
    seen = {}
    for name, run in STACKS.items():
        with Probe(seen.setdefault(name, []).append, sys.exit, CPU):
            run()
    for build in (tensor_parallel, context_parallel, pipeline_stage):
        with Probe(sys.exit, seen.setdefault(build.__name__, []).append, CPU) as probe:
            probe.watch(build())
    (FOLDER / str(RANK)).write_bytes(pickle.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
