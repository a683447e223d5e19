"""Data-parallel loops that are easy to misread. One process stands for rank 0 of four."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from raypower.probe import clocks
from tests.probe.test_probe import probed, train


@pytest.fixture(autouse=True)
def four_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    yield
    dist.destroy_process_group()


def sharded(mesh):
    model = nn.Sequential(*(fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(3)))
    return fully_shard(model, mesh=mesh)


def blindness_of(model):
    with probed() as (steps, _):
        train(model, 5)
    return [step.blindness for step in steps]


def test_a_mesh_that_is_flattened_as_accelerate_does_is_no_context_parallelism():
    mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("dp_shard",))
    assert blindness_of(sharded(mesh._flatten("dp_shard_cp"))) == [None] * 3


def test_a_prefetch_under_hybrid_sharding_is_no_tensor_parallelism():
    model = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    model[0].set_modules_to_forward_prefetch([model[1]])
    assert blindness_of(model) == [None] * 3


def test_a_teachers_fused_layers_give_the_same_results():
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, batch_first=True), 2).eval()
    inputs = torch.randn(3, 33, 128)
    mask = nn.Transformer.generate_square_subsequent_mask(33)
    teach = torch.no_grad()(lambda: teacher(inputs, mask=mask))
    expected = teach()
    outputs = []
    with probed():
        train(nn.Linear(4, 4), 4, between=lambda _: outputs.append(teach()))
    assert [torch.equal(output, expected) for output in outputs] == [True] * 4


def test_the_loaders_time_in_a_deep_accumulation_is_not_the_gpus(monkeypatch):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(clocks, "time", clock)
    model = DistributedDataParallel(nn.Linear(4, 4))
    # The fake group's all-reduce returns no tensor, which DDP refuses.
    model.register_comm_hook(None, noop_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with probed() as (steps, _):
        for _ in range(4):
            for _ in range(64):
                clock.now_s += 1  # Only the loader takes any time.
                model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
    assert (steps[-1].step_s, set(steps[-1].marks_s)) == (64, {1})
