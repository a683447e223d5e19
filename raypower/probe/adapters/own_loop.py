"""A model with no wrapper, whose loop reduces the gradients by itself."""

from torch import nn
from torch.distributed.tensor import DTensor

from raypower.probe.adapters.base import Adapter
from raypower.protocol.blindness import Blindness


class OwnLoop(Adapter):
    reduces = False

    def why_blind(self, module: nn.Module) -> Blindness | None:
        is_split = any(isinstance(parameter, DTensor) for parameter in module.parameters())
        return Blindness.GROUPS if is_split else None
