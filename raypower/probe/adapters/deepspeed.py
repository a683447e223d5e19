"""DeepSpeed's engine, at any ZeRO stage. DeepSpeed is imported only by a job that has it.

It reduces during or after the backward pass, and ZeRO gathers after the optimizer's step. So the
ranks are level only when the engine's step returns.
"""

import sys
import weakref
from importlib import import_module
from typing import Any

import torch.distributed as dist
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
        self.groups = expert_groups(module)
        self.hides_collectives = hides_collectives(module)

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
        # Under Ulysses the engine may have no data-parallel size.
        is_split = module.sequence_parallel_size > 1 or module.dp_world_size < world_size()
        return Blindness.GROUPS if is_split or module.has_moe_layers else None

    def intercept(self, events: Events) -> list[hooks.Undo]:
        def stepped(engine: nn.Module, *_: object) -> None:
            if engine is self._engine():
                events.step()

        engine = import_module(_ENGINE).DeepSpeedEngine
        gatherer = import_module(_GATHERER).PartitionedParameterCoordinator
        waits = ["fetch_sub_module"]
        if self.blindness:
            # In its first passes ZeRO-3 has all ranks compare traces here. They are no one group.
            waits.append("reset_step")
        return [
            *(hooks.patch(gatherer, name, events.wait, events.waited) for name in waits),
            # Unlike `step()`, this is called only after a step's last microbatch.
            hooks.patch(engine, "_take_model_step", lambda *_: None, stepped),
        ]


def expert_groups(engine: nn.Module) -> list[dist.ProcessGroup]:
    """The groups among which this rank's layers route their tokens."""
    groups = (vars(module).get("ep_group") for module in engine.modules())
    return list({group for group in groups if isinstance(group, dist.ProcessGroup)})


def hides_collectives(engine: nn.Module) -> bool:
    """Whether a layer waits inside DeepEP's kernels, or on a second stream as Ulysses can."""
    settings = map(vars, engine.modules())
    return any(
        own.get("comm_backend") == "deepep" or own.get("sp_overlap_comm") for own in settings
    )
