"""Layers that take a set time, and that wait for a group as each kind of parallelism does."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.probe.old_torch import OWN_WEIGHTS
from tests.probe.own_time import work

WIDTH = 4
ROWS = 8


class Block(nn.Module):
    def __init__(self, share=1.0):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH, bias=False)
        self.down = nn.Linear(WIDTH, WIDTH, bias=False)
        self.share = share

    def forward(self, inputs):
        return self.down(work(self.up(inputs), self.share))


class ContextBlock(Block):
    """Gathers the other rank's part of the sequence, as context-parallel attention does."""

    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, inputs):
        keys = functional.all_gather_single(inputs.detach(), 0, self.group)
        return super().forward(inputs + keys.mean(0))


class ExpertBlock(Block):
    """The first rank of each group gets three tokens of four, and its expert works longer."""

    def __init__(self, group):
        super().__init__()
        self.group = group
        self.expert = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, inputs):
        tokens = super().forward(inputs)
        sent = [6, 2]
        counts = functional.all_to_all_single(torch.tensor(sent), None, None, self.group)
        received = counts.tolist()
        tokens = functional.all_to_all_single_autograd(tokens, received, sent, self.group)
        tokens = work(self.expert(tokens), len(tokens) / (4 * ROWS))
        return functional.all_to_all_single_autograd(tokens, sent, received, self.group) + inputs


class OwnBlock(Block):
    """Reduces with plain `torch.distributed`, as Megatron's layers do."""

    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, inputs):
        outputs = super().forward(inputs)
        dist.all_reduce(outputs.detach(), group=self.group)
        return outputs


def split(block, mesh, by_sequence=False):
    """Tensor parallelism, with or without sequence parallelism."""
    layout = Shard(0) if by_sequence else None
    plan = {
        "up": ColwiseParallel(input_layouts=layout),
        "down": RowwiseParallel(output_layouts=layout),
    }
    return parallelize_module(block, mesh, plan, **OWN_WEIGHTS)
