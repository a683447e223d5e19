"""Finds what a loop trains, the framework that it trains with, and the modules that it calls."""

import gc
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import OptimizedModule
from torch.distributed.device_mesh import DeviceMesh

from raypower.probe.adapters import framework_of, pipeline_kinds
from raypower.probe.adapters.base import Adapter
from raypower.probe.adapters.own_loop import OwnLoop
from raypower.probe.adapters.torch_pipeline import TorchPipeline
from raypower.protocol.blindness import Blindness

_PIPELINE_NAME = re.compile(r"(^|_)(pp|pipe\w*)($|_)")
_GROUP_NAME = re.compile(r"(^|_)(tp|cp|ep|sp|tensor|context|expert)($|_)")
# `dp_shard_cp` and the like join several dimensions, and exist even if `cp` has only one rank.
# So does Megatron's `expert_tensor_model_pipeline_parallel_group`, even with only one stage.
_JOINED_NAME = re.compile(r"(^|_)(dp|data|tensor_model_pipeline)($|_)")
# A module with more children than this is a stack of layers, which no loop calls one by one.
_MOST_PARTS = 8


@dataclass
class Survey:
    """`entries` are the trained model as the loop may call it. `others` are any other modules
    that it may call, such as a teacher, or the same model without its wrapper.
    """

    adapter: Adapter
    blindness: Blindness | None
    device: torch.device
    parameters: list[nn.Parameter]
    entries: list[nn.Module]
    others: list[nn.Module]


def search_heap() -> list[Any]:
    """The process's modules, meshes and stages. No framework says when it makes one."""
    kinds = (nn.Module, DeviceMesh, *pipeline_kinds())
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]


def survey(
    found: list[Any], optimizers: Collection[Any], chosen: nn.Module | None
) -> Survey | None:
    """Of the `chosen` model, or else of what the optimizers train. None if no module has that."""
    roots = _roots([thing for thing in found if _is_users_module(thing)])
    trained = _trained(optimizers, roots) if chosen is None else set(map(id, _parameters(chosen)))
    models = [root for root in roots if _has_any(root, trained)]
    if chosen is not None:
        models.append(chosen)
    if not models:
        return None

    wrappers = [w for model in models for w in _wrappers(model) if _has_any(w, trained)]
    model = max(wrappers or models, key=lambda module: sum(1 for _ in module.modules()))
    adapter = (framework_of(model) or OwnLoop)(model)
    # A plain module around a framework's is seldom the one that is called.
    called = wrappers + [m for m in models if not wrappers or m is chosen or _is_compiled(m)]
    entries = {id(module): module for module in called if _takes_hooks(module)}
    others = {id(part): part for root in roots for part in _callable_parts(root)}
    device = next(_parameters(model)).device
    blindness = _other_parallelism(found) or adapter.blindness
    if not (blindness or entries):
        blindness = Blindness.NO_PASSES
    return Survey(
        adapter=adapter,
        blindness=blindness,
        device=device,
        parameters=_trainable(wrappers or models),
        entries=list(entries.values()),
        others=[m for key, m in others.items() if key not in entries and _computes_on(m, device)],
    )


def _is_users_module(thing: object) -> bool:
    """The compiler keeps modules of its own, which have the user's as their children."""
    if not isinstance(thing, nn.Module) or "_modules" not in vars(thing):
        return False
    is_compilers = type(thing).__module__.startswith(("torch._", "torch.fx", "torch.jit"))
    return isinstance(thing, OptimizedModule) or not is_compilers


def _roots(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]


def _trained(optimizers: Collection[Any], roots: list[nn.Module]) -> set[int]:
    """The ids of the parameters that are trained."""
    trained = set()
    wrappers = [wrapper for root in roots for wrapper in _wrappers(root)]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            trained |= set(map(id, group["params"]))
        for wrapper in wrappers:
            framework = framework_of(wrapper)
            if framework and framework.is_stepped_by(wrapper, optimizer):
                trained |= set(map(id, wrapper.parameters()))
    return trained


def _parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    yield from module.parameters()
    # Over tensor parallelism, DDP takes them out of the model, and alone knows them.
    yield from vars(module).get("_module_parameters", ())


def _has_any(module: nn.Module, parameter_ids: set[int]) -> bool:
    return any(id(parameter) in parameter_ids for parameter in _parameters(module))


def _trainable(models: list[nn.Module]) -> list[nn.Parameter]:
    parameters = {id(p): p for model in models for p in model.parameters() if p.requires_grad}
    return list(parameters.values())


def _wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules in it that belong to a framework."""
    if framework_of(module):
        yield module
        return
    for child in module.children():
        yield from _wrappers(child)


def _callable_parts(module: nn.Module, is_part: bool = False) -> Iterator[nn.Module]:
    """A loop may call a module, or a part of it, as `vae.encode()` calls `vae.encoder`."""
    if not _takes_hooks(module):
        return
    is_container = type(module).forward is nn.Module.forward
    if not is_container:
        yield module
    parts = list(module.children())
    if _is_compiled(module) or len(parts) > _MOST_PARTS or (is_part and not is_container):
        return
    for part in parts:
        yield from _callable_parts(part, is_part=not is_container)


def _takes_hooks(module: nn.Module) -> bool:
    # A hook on or in this layer takes it off its fused path, whose results differ.
    # Under FSDP it has hooks already.
    if isinstance(module, nn.TransformerEncoderLayer):
        return framework_of(module) is not None
    return not isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(module, OptimizedModule) or module._compiled_call_impl is not None


def _computes_on(module: nn.Module, device: torch.device) -> bool:
    """A loader's transforms are modules too, but have no parameters on the device."""
    first = next(module.parameters(), None)
    return first is not None and first.device.type in (device.type, "cuda")


def _other_parallelism(found: list[Any]) -> Blindness | None:
    """By any mesh or group of the process: the model's own mesh may have folded it away."""
    stage_kinds = TorchPipeline.kinds()
    if any(isinstance(thing, stage_kinds) for thing in found):
        return Blindness.PIPELINE
    if any(map(_PIPELINE_NAME.search, _names(found))):
        return Blindness.PIPELINE
    return Blindness.GROUPS if names_groups(found) else None


def names_groups(found: list[Any]) -> bool:
    """Whether a mesh or a group is named for tensor, context or expert parallelism."""
    return any(map(_GROUP_NAME.search, _names(found)))


def _names(found: list[Any]) -> list[str]:
    """Of the dimensions and groups that have several ranks."""
    names = [
        name.lower()
        for mesh in found
        if isinstance(mesh, DeviceMesh)
        for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)
        if size > 1
    ]
    groups = dist.distributed_c10d._world.pg_map
    names += [group.group_desc.lower() for group in groups if group.size() > 1]
    return [name for name in names if not _JOINED_NAME.search(name)]
