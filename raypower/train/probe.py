"""Finds a worker's DDP model, and times its arrival at each mark of each step."""

import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from raypower.cluster.messages import Step

_GRADIENT_MARKS = 15


class Probe:
    """Mark 0 is the start of the forward pass; the others are gradients becoming ready.

    A step ends, and the next one's marks are counted from, the moment at which DDP's reductions
    are done. The probe touches no tensor, and an error in it stops only the probe.
    """

    def __init__(self, emit: Callable[[Step], None], give_up: Callable[[str], None]) -> None:
        self._emit, self._give_up = emit, give_up
        self._handles: list[Any] = []
        self._model: weakref.ref[torch.nn.Module] | None = None
        self._marks_s: list[float] = []
        self._origin_s: float | None = None
        self._number = 0
        self._reduces = False
        self._active = True

    def __enter__(self) -> "Probe":
        # Unlike a global forward hook, this one is invisible to torch.compile.
        self._handles.append(register_module_module_registration_hook(self._hook(self._on_child)))
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook(self, method: Callable[..., None], *bound: Any) -> "_Hook":
        return _Hook(functools.partial(self._guarded, method, *bound))

    def _guarded(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._active:
                method(*arguments)
        except Exception as error:
            self._stop(f"the probe failed: {type(error).__name__}: {error}")

    def _stop(self, problem: str) -> None:
        self._active = False
        self._give_up(problem)

    def _on_child(self, parent: torch.nn.Module, name: str, _child: object) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            hook = self._hook(self._on_forward)
            self._handles.append(parent.register_forward_pre_hook(hook, prepend=True))

    def _on_forward(self, model: DistributedDataParallel, _inputs: object) -> None:
        if not torch.is_grad_enabled():
            return
        if self._model is None or self._model() is None:
            self._watch(model)
        if self._model is not None and self._model() is model:
            self._reduces = model.require_backward_grad_sync
            if math.isnan(self._marks_s[0]):
                self._marks_s[0] = time.monotonic()

    def _watch(self, model: DistributedDataParallel) -> None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad][::-1]
        if trained[0].device.type != "cpu":
            self._stop("this release measures leads only for models on the CPU")
            return
        places = np.unique(np.linspace(0, len(trained) - 1, _GRADIENT_MARKS).round().astype(int))
        for mark, place in enumerate(places, start=1):
            hook = self._hook(self._on_gradient, mark)
            self._handles.append(trained[place].register_post_accumulate_grad_hook(hook))
        self._model = weakref.ref(model)
        self._marks_s = [math.nan] * (1 + len(places))

    def _on_gradient(self, mark: int, _parameter: object) -> None:
        self._marks_s[mark] = time.monotonic()
        if self._reduces:
            self._reduces = False
            # DDP's own final callback waits for its reductions. One that is queued by another
            # callback runs after all that were queued during the pass, and so after DDP's.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(functools.partial(queue, self._hook(self._on_reduced)))

    def _on_reduced(self) -> None:
        now_s = time.monotonic()
        if self._origin_s is not None:
            marks_s = tuple(mark_s - self._origin_s for mark_s in self._marks_s)
            self._emit(Step(self._number, self._origin_s, now_s - self._origin_s, marks_s))
        self._number += 1
        self._origin_s = now_s
        self._marks_s = [math.nan] * len(self._marks_s)


class _Hook:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled or copied model gets a hook that does nothing, and loads without raypower.
        return getattr, ({}, "get")
