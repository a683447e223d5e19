"""A Llama-style model under FSDP2, on random tokens: from a tiny one on CPUs to 8B on GPUs.

ray job submit --working-dir . -- python jobs/train_llama.py --config configs/gpu-red.yaml --size 8b
"""

from typing import Any, NamedTuple

import click
import ray.train.torch
import torch
from common import Job, job_options
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    tokens: int


SIZES = {
    "tiny": Size(3, 32, 64, 4, 2, 256, 16),
    "1b": Size(16, 2048, 8192, 32, 8, 128_256, 4096),
    "8b": Size(32, 4096, 14_336, 32, 8, 128_256, 4096),
}


def rotated(heads: torch.Tensor) -> torch.Tensor:
    tokens, half = heads.shape[-2], heads.shape[-1] // 2
    places, pairs = (torch.arange(count, device=heads.device) for count in (tokens, half))
    angles = places[:, None] * 500_000.0 ** (-pairs / half)
    cos, sin, (first, second) = angles.cos(), angles.sin(), heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(heads.dtype)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.counts = [size.heads, size.key_heads, size.key_heads]
        self.norms = nn.ModuleList(nn.RMSNorm(size.width) for _ in range(2))
        self.to_heads = nn.Linear(
            size.width, size.width // size.heads * sum(self.counts), bias=False
        )
        self.from_heads = nn.Linear(size.width, size.width, bias=False)
        self.up = nn.Linear(size.width, 2 * size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        heads = self.to_heads(self.norms[0](stream)).unflatten(-1, (sum(self.counts), -1))
        query, key, value = heads.transpose(1, 2).split(self.counts, dim=1)
        attended = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
        )
        stream = stream + self.from_heads(attended.transpose(1, 2).flatten(2))
        gate, signal = self.up(self.norms[1](stream)).chunk(2, dim=-1)
        return stream + self.down(functional.silu(gate) * signal)


class Llama(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        stream = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            stream = checkpoint(block, stream, use_reentrant=False)
        logits = self.head(self.norm(stream)).flatten(0, 1).float()
        return functional.cross_entropy(logits, tokens[:, 1:].flatten())


def train_loop(settings: dict[str, Any]) -> float:
    size, device = SIZES[settings["size"]], ray.train.torch.get_device()
    # Built with no memory, so that no rank ever holds the whole model.
    with torch.device("meta"):
        model = Llama(size)
    precision = MixedPrecisionPolicy(
        torch.bfloat16 if device.type == "cuda" else None, torch.float32
    )
    for module in (*model.blocks, model):
        fully_shard(module, mp_policy=precision)
    model.to_empty(device=device)
    torch.manual_seed(ray.train.get_context().get_world_rank())
    for parameter in model.parameters():
        shard = parameter.detach().to_local()
        shard.normal_(std=0.02) if parameter.ndim > 1 else shard.fill_(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for _ in range(settings["steps"]):
        loss = model(torch.randint(size.vocabulary, (1, size.tokens + 1), device=device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@job_options
@click.option("--size", type=click.Choice(list(SIZES)), default="tiny", help="8b needs 8 × 40 GB.")
def main(size: str, **options: Any) -> None:
    """Train a Llama-style model with FSDP2 under raypower."""
    job = Job(**options)
    job.fit(job.trainer(train_loop, size=size))


if __name__ == "__main__":
    main()
