"""`torch.distributed.pipelining`, with any schedule. It is imported only by a job that has it."""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from raypower.probe.adapters.pipeline import Chunk, Pass, Pipeline, Plan, Taps

_STAGES = "torch.distributed.pipelining.stage"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_RUN = "_step_microbatches"


class TorchPipeline(Pipeline):
    @staticmethod
    def kinds() -> tuple[type, ...]:
        stages = sys.modules.get(_STAGES)
        return (stages._PipelineStageBase,) if stages else ()

    @classmethod
    def find(cls, found: Sequence[Any]) -> Pipeline | None:
        kinds = cls.kinds()
        stages: list[Any] = [thing for thing in found if issubclass(type(thing), kinds)]
        modules = [stage.submod for stage in stages]
        if not stages or any(map(_reduces_in_every_chunk, modules)):
            return None
        return cls(min(stage.stage_index for stage in stages), modules)

    def tap(self, taps: Taps) -> None:
        schedule = import_module(_SCHEDULES)._PipelineSchedule
        for owner in set(_subclasses(schedule)):
            if _RUN in vars(owner):
                taps.schedule(owner, _RUN, _plan)
        stage = import_module(_STAGES)._PipelineStageBase
        taps.chunk(stage, "forward_one_chunk", Pass.FORWARD, _forward_chunk)
        taps.chunk(stage, "backward_one_chunk", Pass.BACKWARD, _backward_chunk)
        taps.chunk(stage, "backward_weight_one_chunk", Pass.WEIGHTS, _backward_chunk)
        taps.chunk(schedule, "_compute_loss", Pass.LOSS)


def _reduces_in_every_chunk(module: nn.Module) -> bool:
    """A stage puts off the reductions only if its own module is DDP's or FSDP 2's."""
    deferred = (DistributedDataParallel, FSDPModule)
    if isinstance(module, deferred):
        return False
    return any(isinstance(part, (*deferred, FullyShardedDataParallel)) for part in module.modules())


def _subclasses(base: type) -> Iterator[type]:
    subclass: type
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _plan(schedule: Any, *_: object, **__: object) -> Plan:
    return Plan(schedule._n_microbatches, schedule._has_backward)


def _forward_chunk(stage: Any, fwd_chunk_id: int, *_: object, **__: object) -> Chunk:
    return Chunk(stage.stage_index, fwd_chunk_id)


def _backward_chunk(stage: Any, bwd_chunk_id: int, *_: object, **__: object) -> Chunk:
    return Chunk(stage.stage_index, bwd_chunk_id)
