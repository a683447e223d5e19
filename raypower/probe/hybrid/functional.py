"""Finds the operators through which DTensor and compiled code reach their process groups.

Eager code and the code that Inductor writes both call them from Python, as `torch.ops.x.y(...)` or
`torch.ops.x.y.default(...)`. Those objects pass each call to an attribute, which is quick to
replace, and which the compiler neither traces nor guards. A replacement must keep its hash.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

CALL = "_op"

_GROUP_ARGUMENT = "group_name"
_LAUNCHING = ("_c10d_functional", "_c10d_functional_autograd")
# These wait by themselves. Those of `symm_mem` are asynchronous tensor parallelism's.
_BLOCKING = ("_dtensor", "symm_mem")
_SETTING_UP = ("_rendezvous", "get_remote_tensors")


class Operator(NamedTuple):
    """`owner` has the attribute `CALL`. `group_place` is its group's place in the arguments."""

    name: str
    owner: Any
    group_place: int
    blocks: bool

    def group(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dist.ProcessGroup:
        is_positional = self.group_place < len(args)
        group = args[self.group_place] if is_positional else kwargs[_GROUP_ARGUMENT]
        if isinstance(group, dist.ProcessGroup):
            return group
        return torch._C._distributed_c10d._resolve_process_group(group)


def collectives() -> Iterator[Operator]:
    """Every operator that takes a group, so that a new release's are among them."""
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace not in _LAUNCHING + _BLOCKING or "." in name or name in _SETTING_UP:
            continue
        packet = getattr(getattr(torch.ops, namespace), name)
        arguments = [argument.name for argument in packet.default._schema.arguments]
        if _GROUP_ARGUMENT in arguments:
            for owner in (packet, packet.default):
                yield Operator(
                    name, owner, arguments.index(_GROUP_ARGUMENT), namespace in _BLOCKING
                )


def waits() -> tuple[Any, ...]:
    """The owners of `CALL` through which a launched collective is waited for."""
    packet = torch.ops._c10d_functional.wait_tensor
    return packet, packet.default
