"""Hooks that torch.compile does not see, and that a copy of the model does not keep."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

Undo = Callable[[], None]

_COPIED = "raypower.copied_hook"


class Hook:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy gets a function that takes anything, does nothing, and loads without raypower.
        return functools.partial, (sys.audit, _COPIED)


def remove_copied(model: torch.nn.Module) -> None:
    """Take out the forward hooks that a copy of a watched model has, which do nothing."""
    for module in model.modules():
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(table.items()):
                if _is_copied(hook):
                    del table[key]


def _is_copied(hook: object) -> bool:
    return isinstance(hook, functools.partial) and (hook.func, hook.args) == (sys.audit, (_COPIED,))


def around(
    module: torch.nn.Module, before: Callable[..., None], after: Callable[..., None]
) -> list[Undo]:
    """Call `before(module, inputs)` first of all, and `after(module, inputs, output)` last.

    Returns what undoes that.
    """
    compiled = module._compiled_call_impl
    if compiled is None:
        return [
            module.register_forward_pre_hook(before, prepend=True).remove,
            module.register_forward_hook(after).remove,
        ]

    # `module.compile()` runs the module's hooks inside the compiled call. This stays outside.
    def call(*args: Any, **kwargs: Any) -> Any:
        before(module, args)
        output = compiled(*args, **kwargs)
        after(module, args, output)
        return output

    module._compiled_call_impl = call
    return [lambda: setattr(module, "_compiled_call_impl", compiled)]


def patch(owner: Any, name: str, before: Callable[..., None], after: Callable[..., None]) -> Undo:
    """Call `before` and `after`, with its arguments, around a function of a class or a module.

    `after` is called even if the function raises. Returns what undoes that.
    """
    found = vars(owner)[name]
    function = getattr(owner, name)

    # Otherwise torch.compile would take this for the user's code, and compile it.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(*args: Any, **kwargs: Any) -> Any:
        before(*args)
        try:
            return function(*args, **kwargs)
        finally:
            after(*args)

    def undo() -> None:
        # Whoever has wrapped it since must keep their wrapper.
        if vars(owner)[name] is call:
            setattr(owner, name, found)

    setattr(owner, name, call)
    return undo


def undo_all(undo: list[Undo]) -> None:
    while undo:
        undo.pop()()
