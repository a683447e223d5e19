"""Where torch's data parallelism waits for its peers in the middle of a pass."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.fsdp import fully_sharded_data_parallel

from raypower.probe.hybrid.wrappers import After, Wrappers


def wrap_waits(wrappers: Wrappers, pause: Callable[..., bool], resume: After) -> None:
    # Imported here, so that a release that has moved it costs a job only its `Work`.
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    def pause_if_sharded(unit: Any, *_: object, **__: object) -> bool:
        # In a pipeline the parameters usually stay gathered, and then there is no wait.
        return not unit.is_unsharded and pause()

    # The first two enclose the wait on a GPU too. A prefetch calls `unshard` outside them.
    for name in ("pre_forward", "pre_backward", "unshard"):
        wrappers.add(FSDPParamGroup, name, pause_if_sharded, resume)
    wrappers.add(fully_sharded_data_parallel, "_pre_forward_unshard", pause, resume)
    # DDP sends a model's buffers with this, before the forward pass.
    wrappers.add(dist, "_broadcast_coalesced", pause, resume)
