"""DistributedDataParallel. No rank waits until the end of the backward pass."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raypower.probe.adapters.base import Adapter
from raypower.probe.collectives import world_size
from raypower.protocol.blindness import Blindness


class Ddp(Adapter):
    @staticmethod
    def knows(module: nn.Module) -> bool:
        return isinstance(module, DistributedDataParallel)

    def why_blind(self, module: Any) -> Blindness | None:
        return Blindness.GROUPS if module.process_group.size() < world_size() else None
