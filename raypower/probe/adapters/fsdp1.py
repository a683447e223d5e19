"""FullyShardedDataParallel. A rank may wait for each unit's all-gather."""

import math
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_sharded_data_parallel

from raypower.probe import hooks
from raypower.probe.adapters.base import Adapter, Events
from raypower.probe.collectives import world_size
from raypower.protocol.blindness import Blindness


class Fsdp1(Adapter):
    waits_early = True
    reports_hybrid_waits = False

    @staticmethod
    def knows(module: nn.Module) -> bool:
        return isinstance(module, FullyShardedDataParallel)

    def why_blind(self, module: Any) -> Blindness | None:
        # With hybrid sharding, the second group replicates what the first shards.
        groups = (module.process_group, getattr(module, "_inter_node_pg", None))
        replicas = math.prod(group.size() for group in groups if group is not None)
        return Blindness.GROUPS if replicas < world_size() else None

    def intercept(self, events: Events) -> list[hooks.Undo]:
        # On a GPU the wait is one stream's for another, and only this function encloses it.
        owner = fully_sharded_data_parallel
        return [hooks.patch(owner, "_pre_forward_unshard", events.wait, events.waited)]
