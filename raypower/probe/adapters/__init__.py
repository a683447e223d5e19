"""One adapter for each framework.

Accelerate, Hugging Face's `Trainer` and Lightning train through one of these, and need none.
"""

from torch import nn

from raypower.probe.adapters.base import Adapter
from raypower.probe.adapters.ddp import Ddp
from raypower.probe.adapters.deepspeed import DeepSpeed
from raypower.probe.adapters.fsdp1 import Fsdp1
from raypower.probe.adapters.fsdp2 import Fsdp2

_FRAMEWORKS: tuple[type[Adapter], ...] = (DeepSpeed, Fsdp2, Fsdp1, Ddp)


def framework_of(module: nn.Module) -> type[Adapter] | None:
    return next((adapter for adapter in _FRAMEWORKS if adapter.knows(module)), None)
