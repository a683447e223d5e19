"""Hooks that torch.compile does not see, and that a copy of the model does not keep."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


class Hook:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy gets a function that takes anything, does nothing, and loads without raypower.
        return functools.partial, (sys.audit, "raypower.copied_hook")


def around(
    module: torch.nn.Module, before: Callable[..., None], after: Callable[..., None] | None = None
) -> list[Callable[[], None]]:
    """Call `before(module, inputs)` first of all, and `after(module, inputs, output)` last.

    Returns what undoes that.
    """
    compiled = module._compiled_call_impl
    if compiled is None:
        handles = [module.register_forward_pre_hook(before, prepend=True)]
        handles += [module.register_forward_hook(after)] if after else []
        return [handle.remove for handle in handles]

    # `module.compile()` runs the module's hooks inside the compiled call. This stays outside.
    def call(*args: Any, **kwargs: Any) -> Any:
        before(module, args)
        output = compiled(*args, **kwargs)
        if after:
            after(module, args, output)
        return output

    module._compiled_call_impl = call
    return [lambda: setattr(module, "_compiled_call_impl", compiled)]
