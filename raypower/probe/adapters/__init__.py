"""One adapter for each framework.

Accelerate, Hugging Face's `Trainer` and Lightning train through one of these, and need none.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from raypower.probe.adapters.base import Adapter
from raypower.probe.adapters.ddp import Ddp
from raypower.probe.adapters.deepspeed import DeepSpeed
from raypower.probe.adapters.deepspeed_pipeline import DeepSpeedPipeline
from raypower.probe.adapters.fsdp1 import Fsdp1
from raypower.probe.adapters.fsdp2 import Fsdp2
from raypower.probe.adapters.megatron import Megatron
from raypower.probe.adapters.megatron_pipeline import MegatronPipeline
from raypower.probe.adapters.pipeline import Pipeline
from raypower.probe.adapters.torch_pipeline import TorchPipeline

_FRAMEWORKS: tuple[type[Adapter], ...] = (DeepSpeed, Megatron, Fsdp2, Fsdp1, Ddp)
_PIPELINES: tuple[type[Pipeline], ...] = (DeepSpeedPipeline, MegatronPipeline, TorchPipeline)


def framework_of(module: nn.Module) -> type[Adapter] | None:
    return next((adapter for adapter in _FRAMEWORKS if adapter.knows(module)), None)


def pipeline_kinds() -> tuple[type, ...]:
    return tuple(kind for adapter in _PIPELINES for kind in adapter.kinds())


def pipeline_in(found: Sequence[Any]) -> Pipeline | None:
    return next(filter(None, (adapter.find(found) for adapter in _PIPELINES)), None)
