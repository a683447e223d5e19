"""Hybrid jobs on a model of streams. One process stands for one rank of four."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from raypower.probe.clocks import EventClock
from raypower.probe.probe import Probe
from tests.probe.fake_cuda import FakeCuda
from tests.probe.old_torch import OWN_WEIGHTS

CPU = torch.device("cpu")
FORWARD_S = 0.002
BACKWARD_S = 0.004
LOSS_S = 0.003
GROUP_WAIT_S = 0.001
OTHER_WAIT_S = 0.02
RANK = 3

# The GPU on which the layers and the waits take their time.
gpu = SimpleNamespace(cuda=FakeCuda())


@contextmanager
def one_of_four():
    """Each wait holds up the GPU's stream, and never the host."""
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=4)
    gpu.cuda = FakeCuda()
    with pytest.MonkeyPatch.context() as patch:
        # A real group's work has no `wait` of its own. torch 2.6 has no class for a fake one's.
        fake_work = getattr(torch._C._distributed_c10d, "FakeWork", None)
        patch.delattr(fake_work, "wait", raising=False)
        for owner, name, span_s in (
            (torch.ops._c10d_functional.wait_tensor, "_op", GROUP_WAIT_S),
            (dist.Work, "wait", OTHER_WAIT_S),
        ):
            patch.setattr(owner, name, delayed(getattr(owner, name), span_s))
        yield
    dist.destroy_process_group()


def delayed(function, span_s):
    def call(*args, **kwargs):
        run(span_s)
        return function(*args, **kwargs)

    return call


def run(span_s):
    gpu.cuda.compute.run(span_s)


class Compute(torch.autograd.Function):
    @staticmethod
    def forward(_context, inputs):
        run(FORWARD_S)
        return inputs.clone()

    @staticmethod
    def backward(_context, gradient):
        run(BACKWARD_S)
        return gradient


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 4, bias=False)
        self.down = nn.Linear(4, 4, bias=False)

    def forward(self, inputs):
        return self.down(Compute.apply(self.up(inputs))) + inputs


def network(layers, is_split=True, is_sharded=False):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    model = nn.Sequential(*(Layer() for _ in range(layers)))
    for layer in model if is_split else ():
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(layer, mesh["inner"], plan, **OWN_WEIGHTS)
    for module in (*model, model) if is_sharded else ():
        fully_shard(module, mesh=mesh["outer" if is_split else "inner"])
    return model


def whole(model):
    """Returns what runs one step's passes."""
    return lambda: model(torch.ones(2, 4)).sum().backward()


def last_stage(model, microbatches, schedule_type=pipelining.Schedule1F1B):
    def loss(output, _target):
        run(LOSS_S)
        return output.sum()

    example = torch.empty(2, 4, requires_grad=True)
    group = init_device_mesh("cpu", (2, 2)).get_group(0)
    stage = pipelining.PipelineStage(model, 1, 2, CPU, example, example, group=group)
    # The fake group brings no answer from the first stage.
    stage._warmup_forward_vote = lambda *_, **__: torch.ones(1, dtype=torch.int32)
    stage._warmup_backward_result = lambda *_, **__: torch.ones(1, dtype=torch.int32)
    schedule = schedule_type(stage, microbatches, loss_fn=loss)
    return lambda: schedule.step(target=torch.ones(2 * microbatches, 4))


def train(model, passes, steps=8, between=lambda step: None):
    """The host is two steps ahead of the GPU."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    cuda = gpu.cuda
    seen = []
    ends_s = [0.0, 0.0]
    with Probe(seen.append, pytest.fail, CPU, lambda device: EventClock(cuda, device)):
        for step in range(1, steps + 1):
            cuda.host_s = ends_s[-2]
            cuda.records = 0
            passes()
            optimizer.step()
            ends_s.append(cuda.compute.free_s)
            between(step)
    return seen


def works(steps):
    assert len(steps) >= 3
    return [step.work for step in steps]
