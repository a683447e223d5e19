"""DistributedDataParallel. No rank waits until the end of the backward pass."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raypower.probe.adapters.base import Adapter
from raypower.probe.collectives import world_size
from raypower.protocol.blindness import Blindness

# DDP notes in this attribute how a parameter was split.
_SPLIT = "_st_info"


class Ddp(Adapter):
    @staticmethod
    def knows(module: nn.Module) -> bool:
        return isinstance(module, DistributedDataParallel)

    @staticmethod
    def is_stepped_by(module: Any, optimizer: Any) -> bool:
        """Over tensor parallelism, each forward pass makes new parameters on the same memory."""
        remade = {p.data_ptr() for p in module.parameters() if hasattr(p, _SPLIT)}
        stepped = (p for group in optimizer.param_groups for p in group["params"])
        return any(hasattr(p, _SPLIT) and p.data_ptr() in remade for p in stepped)

    def why_blind(self, module: Any) -> Blindness | None:
        return Blindness.GROUPS if module.process_group.size() < world_size() else None
