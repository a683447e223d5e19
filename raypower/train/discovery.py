"""Finds the model that an optimizer trains, and where in it marks can be taken."""

import gc
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn
from torch._dynamo import OptimizedModule
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

_SHARDED = (FSDPModule, FullyShardedDataParallel)
_PARALLEL = (DistributedDataParallel, *_SHARDED)
_OTHER_PARALLELISM = re.compile(r"(^|_)(tp|cp|ep|sp|pp|tensor|context|expert|pipe\w*)($|_)")
_ONLY_DATA_PARALLEL = (
    "raypower can balance only data-parallel jobs, so leave this one in observe mode"
)


@dataclass
class Layout:
    """A mark comes before each of `layers`, and when each of `parameters` has its gradient."""

    root: nn.Module
    layers: list[nn.Module] = field(default_factory=list)
    parameters: list[nn.Parameter] = field(default_factory=list)


def find_model(trained: set[int]) -> nn.Module | None:
    """The outermost DDP or FSDP module that has any of these parameters, by their ids.

    `fully_shard` fires no hook that could be listened for, so this looks through the heap, once.
    """
    kinds = (*_PARALLEL, OptimizedModule)
    wrappers = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    wrappers = [w for w in wrappers if "_parameters" in vars(w) and "_modules" in vars(w)]
    ours = [w for w in wrappers if isinstance(_unwrapped(w), _PARALLEL) and owns(w, trained)]
    return max(ours, key=lambda wrapper: sum(1 for _ in wrapper.modules()), default=None)


def owns(model: nn.Module, trained: set[int]) -> bool:
    return any(id(parameter) in trained for parameter in model.parameters())


def lay_out(root: nn.Module, marks: int) -> Layout:
    sharded = _sharded_layers(root, _unwrapped(root))
    if not sharded and not isinstance(_unwrapped(root), _SHARDED):
        trained = [parameter for parameter in root.parameters() if parameter.requires_grad]
        return Layout(root, parameters=_spaced(trained[::-1], marks))
    # Under FSDP a gradient's hook runs after its collective. Inside a compiled model, none runs.
    return Layout(root, layers=[] if _is_compiled(root) else _spaced(sharded, marks))


def why_blind(root: nn.Module) -> str | None:
    """Why leads would mislead in this job, if they would."""
    model, world = _unwrapped(root), dist.get_world_size() if dist.is_initialized() else 1
    tensors = [p for p in root.parameters() if isinstance(p, DTensor)]
    meshes = {id(p.device_mesh): p.device_mesh for p in tensors}.values()
    for mesh in (getattr(m, "_root_mesh", None) or m for m in meshes):
        for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
            if size > 1 and _OTHER_PARALLELISM.search(name.lower()):
                return (
                    f"its mesh's {name!r} dimension hides a slow GPU in a group; "
                    f"{_ONLY_DATA_PARALLEL}"
                )
    is_sharded = any(isinstance(module, FSDPModule) for module in root.modules())
    if any(sum(not way.is_replicate() for way in p.placements) > is_sharded for p in tensors):
        return f"tensor parallelism hides a slow GPU in its group; {_ONLY_DATA_PARALLEL}"
    replicas = min((mesh.size() for mesh in meshes), default=world)
    if isinstance(model, DistributedDataParallel | FullyShardedDataParallel):
        groups = (model.process_group, getattr(model, "_inter_node_pg", None))
        replicas = int(np.prod([group.size() for group in groups if group is not None]))
    if replicas < world:
        return (
            f"the model is shared by {replicas} of the {world} ranks, as with pipeline stages or "
            f"tensor or expert parallelism; {_ONLY_DATA_PARALLEL}"
        )
    return None


def _unwrapped(module: Any) -> Any:
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, OptimizedModule) or module._compiled_call_impl is not None


def _sharded_layers(parent: nn.Module, model: nn.Module) -> list[nn.Module]:
    """The outermost FSDP units under the model, each with any compiled wrapper that it has."""
    layers = []
    for child in parent.children():
        if child is not model and isinstance(_unwrapped(child), _SHARDED):
            layers.append(child)
        elif child is model or not _is_compiled(child):
            layers += _sharded_layers(child, model)
    return layers


def _spaced(things: Iterable[Any], most: int) -> list[Any]:
    things = list(things)
    places = np.linspace(len(things) - 1, 0, min(most, len(things))).round().astype(int)
    return [things[place] for place in places[::-1]]
