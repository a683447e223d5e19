"""Megatron-Core's 1F1B schedule, interleaved or not.

A loop usually binds its schedule before the first step, so a wrapper there would never run.
The probe counts the microbatches instead.
"""

import weakref
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from raypower.probe.adapters import megatron_layout
from raypower.probe.adapters.pipeline import Chunk, Pass, Pipeline, Taps

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
# The part that begins the model. No other stage sends it an input.
_FIRST_PART = Chunk("first")


class MegatronPipeline(Pipeline):
    @classmethod
    def find(cls, found: Sequence[Any]) -> Pipeline | None:
        wrappers = [thing for thing in found if megatron_layout.is_wrapper(thing)]
        if not wrappers or not megatron_layout.parallel_state().model_parallel_is_initialized():
            return None
        stages = megatron_layout.parallel_state().get_pipeline_model_parallel_group()
        # Newer releases let a model have groups of its own, of which the global ones say nothing.
        parts = [one for one in wrappers if getattr(one, "pp_group", stages) is stages]
        if stages.size() == 1 or not parts:
            return None
        pipeline = cls(stages.rank(), parts, megatron_layout.layer_groups(parts))
        pipeline.hides_collectives = megatron_layout.hides_collectives(parts[0].config)
        return pipeline

    def tap(self, taps: Taps) -> None:
        wrappers: list[Any] = list(self.modules)
        is_interleaved = bool(wrappers[0].config.virtual_pipeline_model_parallel_size)
        parts = _Parts()
        forward = parts.of_forward if is_interleaved else None
        backward = parts.of_backward if is_interleaved else None
        # The schedule's `forward_step` is not used. It also holds the data loader, which only one
        # rank of a group runs, and a loss function that may average over the replicas.
        taps.chunk(type(wrappers[0]), "forward", Pass.FORWARD, forward)
        taps.chunk(import_module(_SCHEDULES), "backward_step", Pass.BACKWARD, backward)

        if wrappers[0].ddp_config.overlap_param_gather:
            taps.data_parallel_wait(*megatron_layout.parameter_gather())
            # Megatron's own function around this wait runs for every parameter of every layer.
            taps.data_parallel_wait(dist.distributed_c10d._CoalescingManager, "wait")
        for experts in megatron_layout.gathered_experts(wrappers):
            taps.uneven_work(experts, "forward")


class _Parts:
    """Tells a rank's virtual stages apart.

    A backward chunk is not told its part. It gets the input that its forward chunk had.
    """

    def __init__(self) -> None:
        self._blocks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._by_input: dict[int, Chunk] = {}

    def of_forward(self, wrapper: nn.Module, /, *_: object, **__: object) -> Chunk:
        if wrapper not in self._blocks:
            self._blocks[wrapper] = _block_with_input(wrapper)
        received = self._blocks[wrapper].input_tensor
        if received is None:
            return _FIRST_PART
        chunk = Chunk(id(wrapper))
        self._by_input[id(received)] = chunk
        return chunk

    def of_backward(self, input_tensor: torch.Tensor | None, *_: object, **__: object) -> Chunk:
        return _FIRST_PART if input_tensor is None else self._by_input.pop(id(input_tensor))


def _block_with_input(wrapper: nn.Module) -> nn.Module:
    """The stack of layers, in which the schedule leaves what the stage before has sent."""
    blocks = [module for module in wrapper.modules() if "input_tensor" in vars(module)]
    if len(blocks) != 1:
        raise LookupError(f"a virtual stage has {len(blocks)} modules with an input_tensor, not 1")
    return blocks[0]
