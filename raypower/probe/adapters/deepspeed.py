"""DeepSpeed's engine, at any ZeRO stage. DeepSpeed is imported only by a job that has it.

It reduces during or after the backward pass, and ZeRO gathers after the optimizer's step. So the
ranks are level only when the engine's step returns.
"""

import sys
import weakref
from importlib import import_module
from typing import Any

from torch import nn

from raypower.probe import hooks
from raypower.probe.adapters.base import Adapter, Events
from raypower.probe.collectives import world_size
from raypower.protocol.blindness import Blindness

_ENGINE = "deepspeed.runtime.engine"
_GATHERER = "deepspeed.runtime.zero.partitioned_param_coordinator"


class DeepSpeed(Adapter):
    waits_early = True
    ends_steps = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._engine = weakref.ref(module)

    @staticmethod
    def knows(module: nn.Module) -> bool:
        return isinstance(module, getattr(sys.modules.get(_ENGINE), "DeepSpeedEngine", ()))

    @staticmethod
    def is_stepped_by(engine: Any, optimizer: object) -> bool:
        """An engine's optimizer has copies of the parameters, and none of the model's own."""
        return optimizer is engine.optimizer or optimizer is engine.basic_optimizer

    def why_blind(self, module: Any) -> Blindness | None:
        if module.pipeline_parallelism:
            return Blindness.PIPELINE
        is_split = module.dp_world_size < world_size() or module.sequence_parallel_size > 1
        return Blindness.GROUPS if is_split or module.has_moe_layers else None

    def intercept(self, events: Events) -> list[hooks.Undo]:
        def stepped(engine: nn.Module, *_: object) -> None:
            if engine is self._engine():
                events.step()

        engine = import_module(_ENGINE).DeepSpeedEngine
        gatherer = import_module(_GATHERER).PartitionedParameterCoordinator
        return [
            hooks.patch(gatherer, "fetch_sub_module", events.wait, events.waited),
            # Unlike `step()`, this is called only after a step's last microbatch.
            hooks.patch(engine, "_take_model_step", lambda *_: None, stepped),
        ]
