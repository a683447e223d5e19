"""Megatron-Core's `DistributedDataParallel`, alone or with tensor, context or expert groups."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from raypower.probe import hooks
from raypower.probe.adapters import megatron_layout
from raypower.probe.adapters.base import Adapter, Events
from raypower.protocol.blindness import Blindness


class Megatron(Adapter):
    def __init__(self, module: Any) -> None:
        self.groups = megatron_layout.layer_groups([module])
        self.hides_collectives = megatron_layout.hides_collectives(module.config)
        # With this setting, a forward pass waits for the parameters that the optimizer has changed.
        self.waits_early = module.ddp_config.overlap_param_gather
        self._experts = megatron_layout.gathered_experts([module])
        super().__init__(module)
        # A pipeline's own adapter names the same functions.
        self.reports_hybrid_waits = self.blindness is not Blindness.PIPELINE

    @staticmethod
    def knows(module: nn.Module) -> bool:
        return megatron_layout.is_wrapper(module)

    @staticmethod
    def is_stepped_by(module: Any, optimizer: Any) -> bool:
        """Megatron's optimizer has fp32 copies of the parameters, or slices of their buffer."""
        stepped = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        parameters = list(module.parameters())
        copies = {id(getattr(parameter, "main_param", None)) for parameter in parameters}
        has_copy = any(id(tensor) in copies for tensor in stepped)
        return has_copy or not _storages(stepped).isdisjoint(_storages(parameters))

    def why_blind(self, module: Any) -> Blindness | None:
        if module.config.pipeline_model_parallel_size > 1:
            return Blindness.PIPELINE
        return Blindness.GROUPS if self.groups else None

    def intercept(self, events: Events) -> list[hooks.Undo]:
        # Otherwise a gather in a forward pass would make the replicas look like one group.
        left_out = [megatron_layout.parameter_gather()] if self.waits_early else []
        left_out += [(experts, "forward") for experts in self._experts]
        return [hooks.patch(owner, name, events.wait, events.waited) for owner, name in left_out]


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    """A tensor subclass, such as one for FP8, may have no storage to ask about."""
    plain = (tensor for tensor in tensors if type(tensor) in (torch.Tensor, nn.Parameter))
    return {tensor.untyped_storage().data_ptr() for tensor in plain} - {0}
