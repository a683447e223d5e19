"""`python -m tests.probe.stacks RANK FOLDER STACK...`: one of two gloo ranks.

It trains with each stack under the probe, and again without. Each rank's clock is seconds off the
other's.
"""

import functools
import gc
import pickle
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from raypower.probe import clocks, manual
from raypower.probe.probe import Probe
from tests.probe import old_torch
from tests.probe.training import LAYER_S, Network, Pace, batches, train

CPU = torch.device("cpu")
FEW_STEPS = 12
compile_ = functools.partial(torch.compile, backend="aot_eager")
reentrant = functools.partial(checkpoint, use_reentrant=True)
recomputed = functools.partial(checkpoint, use_reentrant=False)


def ddp(**options):
    return DistributedDataParallel(Network(**options))


def fsdp1(**options):
    wrap = functools.partial(FullyShardedDataParallel, device_id=CPU, **options)
    model = Network()
    model.layers = nn.ModuleList(map(wrap, model.layers))
    return wrap(model)


def shard(module):
    return fully_shard(module, mesh=init_device_mesh("cpu", (2,)))


def fsdp2(model=None, wrap=shard):
    model = model or Network()
    for index, layer in enumerate(model.layers):
        model.layers[index] = wrap(layer)
    return shard(model)


def fsdp2_with_prefetch():
    model = fsdp2()
    for layer, following in zip(model.layers, model.layers[1:], strict=False):
        layer.set_modules_to_forward_prefetch([following])
    return train(model)


def fsdp2_with_everything():
    model = fsdp2(Network(recomputed, layers=3))
    clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 1.0)
    return train(model, passes=2, after_backward=clip)


def compiled_then_sharded():
    """As Accelerate does it: the compiled wrapper is itself the FSDP module."""
    model = compile_(Network())
    for layer in model.layers:
        shard(layer)
    return train(shard(model))


def own_reduction(is_async=False, watched=False):
    model = Network()
    if watched:
        manual.watch(model)

    def reduce():
        works = [all_reduce(p.grad, async_op=is_async) for p in model.parameters()]
        for work in filter(None, works):
            work.wait()

    return train(model, after_backward=reduce)


def distillation(wrap):
    teacher = Network(layers=3).requires_grad_(False)
    return train(wrap(Network(layers=3)), before=teacher)


def dpo(wrap, unwrapped=False):
    model = wrap(Network(layers=3))
    return train(model, before=model.module if unwrapped else model)


def gather_before_forward():
    """Hugging Face's Trainer counts a step's tokens so. Then all start the pass together."""
    return train(ddp(), before=lambda batch: all_reduce(torch.ones(1)) or 0)


def closure():
    """As Lightning does it: the pass that reduces runs inside the optimizer's step."""
    model = ddp(layers=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def backward(batch):
        loss = model(batch).square().sum()
        loss.backward()
        return loss

    for _, is_last, batch in batches(passes=2):
        if is_last:
            loss = optimizer.step(closure=functools.partial(backward, batch))
            optimizer.zero_grad()
        else:
            with model.no_sync():
                backward(batch)
    return loss.item()


def zero(stage, passes=1, watched=False):
    import deepspeed

    model = Network(layers=6 // passes)
    if watched:
        manual.watch(model)
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 1.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    for _, _, batch in batches(passes):
        loss = engine(batch).square().sum()
        engine.backward(loss)
        engine.step()
    return loss.item()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = Network(layers=3)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for _, _, batch in batches(passes=2):
        with accelerator.accumulate(model):
            loss = model(batch).square().sum()
            accelerator.backward(loss)
            accelerator.gather(loss.detach())
            optimizer.step()
            optimizer.zero_grad()
    return loss.item()


BALANCED = {
    "ddp": lambda: train(ddp()),
    "accumulation": lambda: train(ddp(layers=2), passes=4),
    "accumulation with a closure": closure,
    "reentrant checkpoints": lambda: train(ddp(call=reentrant, layers=3)),
    "two optimizers": lambda: train(ddp(), optimizers=2),
    "gradient scaler": lambda: train(ddp(), scaled=True),
    "gather before forward": gather_before_forward,
    "compiled ddp": lambda: train(compile_(ddp())),
    "fsdp1": lambda: train(fsdp1()),
    "fsdp1 with prefetch": lambda: train(fsdp1(forward_prefetch=True)),
    "fsdp2": lambda: train(fsdp2()),
    "fsdp2 with prefetch": fsdp2_with_prefetch,
    "fsdp2 with everything": fsdp2_with_everything,
    "layers compiled, then sharded": lambda: train(fsdp2(wrap=lambda x: shard(compile_(x)))),
    "layers sharded, then compiled": lambda: train(fsdp2(wrap=lambda x: compile_(shard(x)))),
    "compiled, then sharded": compiled_then_sharded,
    "sharded, then compiled": lambda: train(compile_(fsdp2())),
    "own reduction": own_reduction,
    "own reduction, watched and async": lambda: own_reduction(is_async=True, watched=True),
    "distillation": lambda: distillation(DistributedDataParallel),
    "distillation under fsdp2": lambda: distillation(fsdp2),
    "dpo": lambda: dpo(DistributedDataParallel),
    "dpo past the wrapper": lambda: dpo(DistributedDataParallel, unwrapped=True),
    "dpo under fsdp2": lambda: dpo(fsdp2),
    "accelerate": accelerate,
    "zero 1": lambda: zero(1),
    "zero 2, watched": lambda: zero(2, passes=2, watched=True),
    "zero 3": lambda: zero(3),
}


def tensor_parallel():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    return train(parallelize_module(model, init_device_mesh("cpu", (2,)), plan), steps=FEW_STEPS)


def own_tensor_parallel():
    model = Network(layers=1)
    model.first.register_forward_hook(lambda _, __, output: all_reduce(output.detach()))
    model.first.weight.register_hook(lambda _: all_reduce(torch.ones(1000)))
    return train(model, steps=FEW_STEPS)


def context_parallel():
    """As torchtitan's meshes are made: the model's own does not show `cp`."""
    world = init_device_mesh("cpu", (2,), mesh_dim_names=("world",))
    loading = init_device_mesh("cpu", (1, 2), mesh_dim_names=("batch", "cp"))
    assert loading["cp"].size() == 2
    return train(fully_shard(Network(layers=1), mesh=world), steps=FEW_STEPS)


def pipeline(watched=True):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = Network(layers=1 + dist.get_rank())
    if watched:
        manual.watch(model)
    stage = PipelineStage(model, dist.get_rank(), 2, CPU)
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, _: output.square().sum())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _, _, batch in batches(steps=FEW_STEPS):
        schedule.step(target=batch) if dist.get_rank() else schedule.step(batch)
        optimizer.step()
    return model.first.weight.sum().item()


def own_pipeline():
    model = Network(layers=1)
    manual.watch(model)
    pass_on = dist.recv if dist.get_rank() else dist.send

    def exchange():
        pass_on(torch.ones(1000), 1 - dist.get_rank())
        all_reduce(torch.ones(1))

    return train(model, after_backward=exchange, steps=FEW_STEPS)


def replicas_of_a_stage():
    group = dist.new_subgroups(1)[0]
    return train(DistributedDataParallel(Network(layers=1), process_group=group), steps=FEW_STEPS)


def no_module():
    weights = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.01)
    for _, _, batch in batches(steps=FEW_STEPS):
        (batch @ weights).square().sum().backward()
        all_reduce(weights.grad)
        optimizer.step()
    return weights.sum().item()


# A mesh for context parallelism counts for as long as its process lives, so that comes last.
UNBALANCED = {
    "no module": no_module,
    "own pipeline": own_pipeline,
    "own tensor parallel": own_tensor_parallel,
    "replicas of a stage": replicas_of_a_stage,
    "tensor parallel": tensor_parallel,
    "pipeline": pipeline,
    "context parallel": context_parallel,
}


def run(stack, layer_s):
    gc.collect()
    torch.manual_seed(0)
    torch._dynamo.reset()
    Pace.layer_s = layer_s
    return (BALANCED | UNBALANCED)[stack]()


def main(rank, folder, stacks):
    torch.set_num_threads(1)
    old_torch.allow_fsdp2_on_cpu()
    clocks.time = SimpleNamespace(monotonic=lambda: time.monotonic() + 7.3 * rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    seen = {}
    for stack in stacks:
        steps = []
        with Probe(steps.append, sys.exit, CPU) as manual.probe:
            loss = run(stack, LAYER_S)
        manual.probe = None
        seen[stack] = SimpleNamespace(steps=steps, loss=loss, plain_loss=run(stack, 0))
    (folder / str(rank)).write_bytes(pickle.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
