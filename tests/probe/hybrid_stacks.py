"""`python -m tests.probe.hybrid_stacks RANK FOLDER JOB...`: one of four gloo ranks.

It trains each job under the probe, and again without. Ranks 0 and 1 are one group or one stage,
and 2 and 3 the other. A pipeline's second stage has a third more work than its first.
"""

import functools
import gc
import itertools
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel

from raypower.probe.probe import Probe
from tests.probe import old_torch
from tests.probe.hybrid_models import ROWS, WIDTH, Block, ContextBlock, ExpertBlock, OwnBlock, split
from tests.probe.own_time import SleepClock
from tests.probe.training import Pace

CPU = torch.device("cpu")
SLOW_RANK = 1
SLOWNESS = 0.1
HEAVY = 4 / 3
MICROBATCHES = 4
# The probe learns the job in the first steps. A rank is slow in the last.
FIRST_STEPS = 4
PHASE_STEPS = 12
STEPS = FIRST_STEPS + 2 * PHASE_STEPS
EVALUATED_AFTER = 8


def phase_of(number):
    if number <= FIRST_STEPS:
        return None
    return "healthy" if number <= FIRST_STEPS + PHASE_STEPS else "slow"


def train(modules, run, evaluate=None):
    """Returns this rank's weights."""
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.001) for module in modules]
    random = torch.Generator().manual_seed(dist.get_rank())
    for number in range(1, STEPS + 1):
        is_slow = dist.get_rank() == SLOW_RANK and phase_of(number) == "slow"
        Pace.slowness = SLOWNESS if is_slow else 0
        batch = torch.randn(ROWS, WIDTH, generator=random)
        run(batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if evaluate and number == EVALUATED_AFTER:
            with torch.no_grad():
                evaluate(batch)
    weights = [weight.detach() for module in modules for weight in module.parameters()]
    return [(one.to_local() if isinstance(one, DTensor) else one).tolist() for one in weights]


def train_whole(model, evaluated=False, recompiled=False):
    numbers = itertools.count(1)

    def run(batch):
        # The second time, the compiler works while the probe's wrappers are on.
        if recompiled and next(numbers) == FIRST_STEPS:
            torch._dynamo.reset()
        model(batch).square().mean().backward()

    return train([model], run, model if evaluated else None)


def two_by_two():
    """No name says what a dimension is for."""
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def sharded(blocks, mesh, **options):
    model = nn.Sequential(*blocks)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def compiled(module, backend):
    if backend:
        module.compile(backend=backend, fullgraph=True)
    return module


def tensor_and_fsdp(by_sequence=False, backend=None):
    mesh = two_by_two()
    blocks = [compiled(split(Block(), mesh["inner"], by_sequence), backend) for _ in range(3)]
    return train_whole(sharded(blocks, mesh["outer"]), evaluated=not backend, recompiled=backend)


def tensor_and_ddp():
    mesh = init_device_mesh("cpu", (2, 2))
    inner = DeviceMesh.from_group(mesh.get_group(1), "cpu")
    model = nn.Sequential(*(split(Block(), inner) for _ in range(3)))
    _pre_dp_module_transform(model)
    return train_whole(DistributedDataParallel(model, process_group=mesh.get_group(0)))


def under_fsdp_of_all_ranks(make_block):
    """As torchtitan folds `cp` into `fsdp`: the model's own mesh shows nothing."""
    world = init_device_mesh("cpu", (4,), mesh_dim_names=("world",))
    group = two_by_two().get_group("inner")
    return train_whole(sharded([make_block(group) for _ in range(3)], world))


def with_fsdp(block, mesh, **options):
    return sharded([block], mesh, **options)


def with_ddp(block, mesh):
    return DistributedDataParallel(block, process_group=mesh.get_group())


def shapes(index):
    """Without them a stage tries a backward pass, which DDP does not survive."""
    size = (ROWS // MICROBATCHES, WIDTH)
    return {
        "input_args": torch.empty(size, requires_grad=index > 0),
        "output_args": torch.empty(size, requires_grad=True),
    }


def pipeline(schedule_type, wrap, places=((0,), (1,)), evaluated=False):
    """`places` has the parts that each stage runs."""
    mesh = two_by_two()
    place = mesh.get_local_rank("outer")
    own = places[place]
    share = (HEAVY if place else 1) / len(own)
    modules = [wrap(Block(share), mesh["inner"]) for _ in own]
    group = mesh.get_group("outer")
    stages = [
        pipelining.PipelineStage(module, index, 2 * len(own), CPU, group=group, **shapes(index))
        for module, index in zip(modules, own, strict=True)
    ]
    schedule = schedule_type(
        stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=nn.functional.mse_loss
    )

    def run(method, batch):
        method(*([] if place else [batch]), target=batch)

    evaluate = functools.partial(run, schedule.eval) if evaluated else None
    return train(modules, functools.partial(run, schedule.step), evaluate)


LOOPED = ((0, 2), (1, 3))
V_SHAPED = ((0, 3), (1, 2))

IN_GROUPS = {
    "tensor and fsdp": tensor_and_fsdp,
    "tensor and ddp, unnamed": tensor_and_ddp,
    "sequence and fsdp, inductor": lambda: tensor_and_fsdp(by_sequence=True, backend="inductor"),
    "context": lambda: under_fsdp_of_all_ranks(ContextBlock),
    "experts": lambda: under_fsdp_of_all_ranks(ExpertBlock),
    "plain collectives": lambda: under_fsdp_of_all_ranks(OwnBlock),
}
PIPELINES = {
    "gpipe and ddp": lambda: pipeline(pipelining.ScheduleGPipe, with_ddp),
    "1f1b and fsdp": lambda: pipeline(pipelining.Schedule1F1B, with_fsdp, evaluated=True),
    "interleaved, compiled": lambda: pipeline(
        pipelining.ScheduleInterleaved1F1B,
        lambda block, mesh: with_fsdp(compiled(block, "aot_eager"), mesh),
        LOOPED,
    ),
    "zero-bubble": lambda: pipeline(pipelining.ScheduleInterleavedZeroBubble, with_fsdp, LOOPED),
    "zero-bubble v": lambda: pipeline(
        pipelining.ScheduleZBVZeroBubble,
        functools.partial(with_fsdp, reshard_after_forward=False),
        V_SHAPED,
    ),
    "1f1b and tensor": lambda: pipeline(pipelining.Schedule1F1B, split),
    "1f1b and tensor, compiled": lambda: pipeline(
        pipelining.Schedule1F1B, lambda block, mesh: compiled(split(block, mesh), "aot_eager")
    ),
}
JOBS = IN_GROUPS | PIPELINES


def has_split_stages(job):
    return job in PIPELINES and "tensor" in job


def layer_s_of(job):
    """A split stage's time has its waits for a peer, who may be short of a core."""
    return 0.05 if has_split_stages(job) else 0.01


def run(job, layer_s):
    torch._dynamo.reset()
    counters.clear()
    gc.collect()
    torch.manual_seed(0)
    Pace.layer_s = layer_s
    weights = JOBS[job]()
    graphs = (counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
    return SimpleNamespace(weights=weights, graphs=graphs)


def main(rank, folder, jobs):
    torch.set_num_threads(1)
    old_torch.allow_fsdp2_on_cpu()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    seen = {}
    for job in jobs:
        steps = []
        with Probe(steps.append, sys.exit, CPU, lambda _: SleepClock()):
            probed = run(job, layer_s_of(job))
        seen[job] = SimpleNamespace(steps=steps, probed=probed, plain=run(job, 0))
    (folder / str(rank)).write_bytes(pickle.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
