"""Which ranks a rank waits for inside its layers. No name of a mesh or a group is read."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

Ranks = frozenset[int]


class Groups:
    """Some are `expected`, by how the model is split. Others are seen in its collectives.

    With `are_hidden`, the framework is known to wait for them in ways that cannot be seen.
    """

    def __init__(self, expected: Iterable[dist.ProcessGroup], are_hidden: bool) -> None:
        self._are_hidden = are_hidden
        self._expected = {_ranks(group) for group in expected if group.size() > 1}
        self._seen: set[Ranks] = set()

    @property
    def leaders(self) -> tuple[int, ...]:
        return tuple(sorted({min(ranks) for ranks in self._expected | self._seen}))

    @property
    def are_all_seen(self) -> bool:
        """If not, some group's waits are hidden, and would count as compute."""
        seen = frozenset().union(*self._seen)
        return not self._are_hidden and all(ranks <= seen for ranks in self._expected)

    def see(self, group: dist.ProcessGroup) -> None:
        if group.size() > 1:
            self._seen.add(_ranks(group))


def splitting(modules: Iterable[nn.Module]) -> set[dist.ProcessGroup]:
    """The groups over which these modules' parameters stay split while they compute."""
    return {group for module in modules for group in _splitting(module, frozenset())}


def _splitting(module: nn.Module, sharding: frozenset[Ranks]) -> Iterator[dist.ProcessGroup]:
    """`sharding` has the groups over which FSDP gathers this module's parameters."""
    if isinstance(module, FSDPModule):
        sharding = frozenset(map(_ranks, _fsdp_groups(module)))
    for parameter in module.parameters(recurse=False):
        if not isinstance(parameter, DTensor):
            continue
        for dimension, placement in enumerate(parameter.placements):
            if placement.is_replicate():
                continue
            group = parameter.device_mesh.get_group(dimension)
            if not any(_ranks(group) <= ranks for ranks in sharding):
                yield group
    for child in module.children():
        yield from _splitting(child, sharding)


def _fsdp_groups(module: Any) -> Iterator[dist.ProcessGroup]:
    state = module._get_fsdp_state()
    # Older releases have one at most.
    units = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for unit in filter(None, units):
        yield from unit.mesh_info.mesh.get_all_groups()


def _ranks(group: dist.ProcessGroup) -> Ranks:
    return frozenset(dist.get_process_group_ranks(group))
