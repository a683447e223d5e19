"""How a Megatron-Core job is split. Megatron-Core is imported only by a job that has it."""

import sys
from importlib import import_module
from typing import Any

import torch.distributed as dist
from torch import nn

_WRAPPER = "megatron.core.distributed.distributed_data_parallel"
_STATE = "megatron.core.parallel_state"
_BUCKETS = "megatron.core.distributed.param_and_grad_buffer"

# With any of these settings, a layer waits inside another library's kernels, on another stream,
# or in a CUDA graph. Each is in only some releases.
_HIDING_SETTINGS = (
    "tp_comm_overlap",
    "symmetric_ar_type",
    "moe_shared_expert_overlap",
    "enable_cuda_graph",
    "external_cuda_graph",
)


def is_wrapper(thing: object) -> bool:
    """Whether this is Megatron's own `DistributedDataParallel`, around one part of a model."""
    wrapper = getattr(sys.modules.get(_WRAPPER), "DistributedDataParallel", ())
    return issubclass(type(thing), wrapper)


def parallel_state() -> Any:
    return import_module(_STATE)


def layer_groups(wrappers: list[Any]) -> list[dist.ProcessGroup]:
    """The groups that these parts' layers wait for."""
    state = parallel_state()
    groups = [state.get_tensor_model_parallel_group(), state.get_context_parallel_group()]
    if any(map(_expert_layers, wrappers)):
        groups.append(state.get_expert_model_parallel_group())
        groups.append(state.get_expert_tensor_parallel_group())
    return [group for group in groups if group.size() > 1]


def hides_collectives(config: Any) -> bool:
    """Whether layers wait unseen, although the embedding's and the loss's collectives show."""
    return (
        any(getattr(config, name, False) for name in _HIDING_SETTINGS)
        or getattr(config, "cuda_graph_impl", "none") != "none"
        # This one is DeepEP.
        or config.moe_token_dispatcher_type == "flex"
        # Transformer Engine's attention passes keys around its ring on a second stream.
        or config.context_parallel_size > 1
    )


def parameter_gather() -> tuple[type, str]:
    """The method that launches the distributed optimizer's gathers, at times inside a pass."""
    return import_module(_BUCKETS)._ParamAndGradBucketGroup, "start_param_sync"


def gathered_experts(wrappers: list[Any]) -> set[type]:
    """The classes whose `forward` runs experts that get their tokens without an all-to-all.

    Their work varies with the routing, and no collective tells the probe so.
    """
    config = wrappers[0].config
    if config.expert_model_parallel_size == 1 or config.moe_token_dispatcher_type != "allgather":
        return set()
    kinds = {type(layer.experts) for wrapper in wrappers for layer in _expert_layers(wrapper)}
    return {next(base for base in kind.__mro__ if "forward" in vars(base)) for kind in kinds}


def _expert_layers(wrapper: nn.Module) -> list[Any]:
    return [module for module in wrapper.modules() if hasattr(module, "token_dispatcher")]
