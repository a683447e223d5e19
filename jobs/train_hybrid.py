"""A Llama-style model under FSDP2, tensor and pipeline parallelism, on random tokens.

ray job submit --working-dir . -- python jobs/train_hybrid.py --config configs/gpu-red.yaml \
    --size 8b --workers 16 --pipeline 4 --tensor 2 --microbatches 32
"""

from typing import Any

import click
import ray.train.torch
import torch
from common import Job, job_options
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from train_llama import SIZES, Size, rotated

SCHEDULES = {"1f1b": pipelining.Schedule1F1B, "gpipe": pipelining.ScheduleGPipe}


class Block(nn.Module):
    """Each projection is a layer of its own, so that it can be split by heads."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_width = size.width // size.heads
        self.norms = nn.ModuleList(nn.RMSNorm(size.width) for _ in range(2))
        self.query = nn.Linear(size.width, size.width, bias=False)
        self.key = nn.Linear(size.width, self.head_width * size.key_heads, bias=False)
        self.value = nn.Linear(size.width, self.head_width * size.key_heads, bias=False)
        self.from_heads = nn.Linear(size.width, size.width, bias=False)
        self.gate = nn.Linear(size.width, size.hidden, bias=False)
        self.up = nn.Linear(size.width, size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](stream)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
        )
        stream = stream + self.from_heads(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](stream)
        return stream + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Stage(nn.Module):
    """One stage's layers. The first also has the embedding, and the last the output layer."""

    def __init__(self, size: Size, layers: int, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width) if is_first else None
        self.blocks = nn.ModuleList(Block(size) for _ in range(layers))
        self.norm = nn.RMSNorm(size.width) if is_last else None
        self.head = nn.Linear(size.width, size.vocabulary, bias=False) if is_last else None

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        stream = self.embedding(given) if self.embedding else given
        for block in self.blocks:
            stream = block(stream)
        return self.head(self.norm(stream)) if self.norm and self.head else stream


def split_tensors(model: Stage, mesh: DeviceMesh) -> None:
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
        parallelize_module(block.from_heads, mesh, RowwiseParallel())
        parallelize_module(block.down, mesh, RowwiseParallel())
    if model.embedding:
        parallelize_module(model.embedding, mesh, RowwiseParallel(input_layouts=Replicate()))
    if model.head:
        parallelize_module(model.head, mesh, ColwiseParallel(output_layouts=Replicate()))


def build(size: Size, layers: list[int], mesh: DeviceMesh, device: torch.device) -> Stage:
    place = mesh["pp"].get_local_rank()
    # Built with no memory, so that no rank ever holds a whole stage.
    with torch.device("meta"):
        model = Stage(size, layers[place], is_first=place == 0, is_last=place == len(layers) - 1)
    if mesh["tp"].size() > 1:
        split_tensors(model, mesh["tp"])
    precision = MixedPrecisionPolicy(
        torch.bfloat16 if device.type == "cuda" else None, torch.float32
    )
    for module in (*model.blocks, model):
        # Gathering the parameters again for each microbatch would cost more than it frees.
        fully_shard(module, mesh=mesh["dp"], mp_policy=precision, reshard_after_forward=False)
    model.to_empty(device=device)
    torch.manual_seed(mesh.get_rank())
    for parameter in model.parameters():
        shard = parameter.detach().to_local()
        shard.normal_(std=0.02) if parameter.ndim > 1 else shard.fill_(1)
    return model


def next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def train_loop(settings: dict[str, Any]) -> float:
    size = SIZES[settings["size"]]
    device = ray.train.torch.get_device()
    stages = len(settings["layers"])
    replicas = torch.distributed.get_world_size() // (stages * settings["tensor"])
    mesh = init_device_mesh(
        device.type, (stages, replicas, settings["tensor"]), mesh_dim_names=("pp", "dp", "tp")
    )
    model = build(size, settings["layers"], mesh, device)
    stage = pipelining.PipelineStage(
        model, mesh["pp"].get_local_rank(), stages, device, group=mesh["pp"].get_group()
    )
    schedule = SCHEDULES[settings["schedule"]](stage, settings["microbatches"], next_token_loss)
    # The norms are not split across a group, and one update cannot span two meshes.
    by_mesh: dict[DeviceMesh, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        by_mesh.setdefault(parameter.device_mesh, []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": own} for own in by_mesh.values()], lr=3e-4)

    # All the ranks of one replica draw the same tokens.
    random = torch.Generator(device).manual_seed(mesh["dp"].get_local_rank())
    shape = (settings["microbatches"], size.tokens + 1)
    for _ in range(settings["steps"]):
        tokens = torch.randint(size.vocabulary, shape, generator=random, device=device)
        inputs = [tokens[:, :-1].contiguous()] if stage.is_first else []
        targets = tokens[:, 1:] if stage.is_last else None
        losses: list[torch.Tensor] = []
        schedule.step(*inputs, target=targets, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()

    # Only the last stage knows the loss, and Ray Train returns rank 0's value.
    loss = torch.stack(losses).mean().detach() if losses else torch.zeros((), device=device)
    torch.distributed.all_reduce(loss, group=mesh["pp"].get_group())
    return loss.item()


def layers_by_stage(given: str | None, total: int, stages: int) -> list[int]:
    """By default the model's layers are split as evenly as can be, with at least one a stage."""
    if given is None:
        return [max(1, (total + stage) // stages) for stage in range(stages)]
    counts = given.split(",")
    if len(counts) != stages or not all(count.isdecimal() and int(count) for count in counts):
        raise click.UsageError(f"--layers needs {stages} numbers from 1, one for each stage")
    return [int(count) for count in counts]


@job_options
@click.option("--size", type=click.Choice(list(SIZES)), default="tiny")
@click.option("--pipeline", type=click.IntRange(min=1), default=2, help="The number of stages.")
@click.option(
    "--tensor", type=click.IntRange(min=1), default=2, help="The GPUs that split a layer."
)
@click.option("--microbatches", type=click.IntRange(min=1), default=8)
@click.option("--schedule", type=click.Choice(list(SCHEDULES)), default="1f1b")
@click.option("--layers", help="Each stage's layers, such as 9,7.  [default: an even split]")
def main(
    size: str,
    pipeline: int,
    tensor: int,
    microbatches: int,
    schedule: str,
    layers: str | None,
    **options: Any,
) -> None:
    """Train a Llama-style model with FSDP2, tensor and pipeline parallelism under raypower.

    FSDP2 shards each stage over the workers that are left: workers / (pipeline × tensor).
    """
    job = Job(**options)
    if job.workers % (pipeline * tensor):
        raise click.UsageError(f"--workers must be a multiple of {pipeline * tensor}")
    if SIZES[size].key_heads % tensor:
        raise click.UsageError(f"--tensor must divide the {SIZES[size].key_heads} key heads")
    if microbatches < pipeline:
        raise click.UsageError("--microbatches must be at least --pipeline")
    trainer = job.trainer(
        train_loop,
        size=size,
        layers=layers_by_stage(layers, SIZES[size].layers, pipeline),
        tensor=tensor,
        microbatches=microbatches,
        schedule=schedule,
    )
    job.fit(trainer)


if __name__ == "__main__":
    main()
