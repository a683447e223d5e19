"""DeepSpeed's `PipelineEngine`, with 1F1B or DualPipeV. The engine's adapter ends its steps."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from raypower.probe.adapters import deepspeed
from raypower.probe.adapters.pipeline import Chunk, Pass, Pipeline, Plan, Taps

_ENGINE = "deepspeed.runtime.pipe.engine"
_SCHEDULE = "deepspeed.runtime.pipe.schedule"


class DeepSpeedPipeline(Pipeline):
    @classmethod
    def find(cls, found: Sequence[Any]) -> Pipeline | None:
        kind = getattr(sys.modules.get(_ENGINE), "PipelineEngine", ())
        engines = [thing for thing in found if issubclass(type(thing), kind)]
        # A process may have several engines, such as a reference model's.
        if len({engine.stage_id for engine in engines}) != 1:
            return None
        engine = engines[0]
        groups = [engine.grid.get_slice_parallel_group(), *deepspeed.expert_groups(engine)]
        pipeline = cls(engine.stage_id, [engine], groups)
        pipeline.hides_collectives = deepspeed.hides_collectives(engine)
        return pipeline

    def tap(self, taps: Taps) -> None:
        engine: Any = self.modules[0]
        schedule = import_module(_SCHEDULE)
        taps.schedule(type(engine), "_exec_schedule", _plan)
        # The engine runs the functions in this table, and not its methods of the same names.
        instructions = engine._INSTRUCTION_MAP
        taps.chunk(instructions, schedule.ForwardPass, Pass.FORWARD, _chunk)
        taps.chunk(instructions, schedule.BackwardPass, Pass.BACKWARD, _chunk)


def _plan(engine: Any, pipe_schedule: Any) -> Plan:
    return Plan(pipe_schedule.micro_batches, is_training=engine.module.training)


def _chunk(*_: object, phase: int = 0, **__: object) -> Chunk:
    """Under DualPipeV a rank has two parts, which DeepSpeed calls phases."""
    return Chunk(phase)
