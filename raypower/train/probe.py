"""Times a worker's arrival at each mark of each step."""

import dataclasses
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from raypower.cluster.messages import Step
from raypower.train import discovery, hooks
from raypower.train.clocks import END, Clock, EventClock, HostClock, Times
from raypower.train.passes import Passes

# With the start, the last pass's start, the forward pass's end and the step's end, 16 stamps.
_INNER_MARKS = 12
_START, _PASS_START, _FORWARD_END = 0, -2, -3
_MOST_MANUAL_MARKS = 15
_OUTPUTS_HOOKED = 4
_SEARCHES = 3
_IDLE_STEPS = 25


class _Tag(NamedTuple):
    number: int
    began_s: float
    passes: int
    slots: tuple[int, ...]


def clock_for(device: torch.device) -> Clock:
    return EventClock(torch.cuda, device) if device.type == "cuda" else HostClock()


class Probe:
    """Mark 0 is the start of a step's first forward pass; the others are in its last pass.

    A step ends, and the next one's marks count from, the moment at which the reductions of the
    last backward pass before an optimizer's step are done. The probe touches no tensor, and an
    error in it stops only the probe.
    """

    def __init__(
        self,
        emit: Callable[[Step], None],
        give_up: Callable[[str], None],
        device: torch.device,
        make_clock: Callable[[torch.device], Clock] = clock_for,
    ) -> None:
        self._emit, self._give_up, self._make_clock = emit, give_up, make_clock
        self._clock = make_clock(device)
        self._active = True
        self._undo: list[Callable[[], None]] = []
        self._model: Callable[[], nn.Module | None] = lambda: None
        # Whether each optimizer, by its id, trains the model.
        self._optimizers: dict[int, bool] = {}
        self._searches = self._idle_steps = 0
        self._slots: tuple[int, ...] = ()
        self._has_gradients = False
        self._passes = Passes()
        self._began_s = time.monotonic()
        self._manual_marks: int | None = None
        self._manual_steps = self._is_chosen = self._in_forward = self._in_backward = False
        self._on_output_hook = self._hook(self._on_output_gradient)
        self.watch = self._hook(self._choose)
        self.mark, self.step = self._hook(self._mark), self._hook(self._step)

    def __enter__(self) -> "Probe":
        self._optimizer_handle = register_optimizer_step_pre_hook(self._hook(self._on_optimizer))
        return self

    def __exit__(self, *_: object) -> None:
        self._active = False
        self._optimizer_handle.remove()
        self._unwatch()

    def _hook(self, method: Callable[..., None], *bound: Any) -> hooks.Hook:
        return hooks.Hook(functools.partial(self._guarded, method, *bound))

    def _guarded(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._active:
                method(*arguments)
        except Exception as error:
            self._stop(f"the probe failed: {type(error).__name__}: {error}")

    def _stop(self, problem: str) -> None:
        self._active = False
        self._give_up(problem)

    def _choose(self, model: nn.Module) -> None:
        self._is_chosen = True
        self._watch(model)

    def _watch(self, model: nn.Module) -> None:
        self._unwatch()
        if problem := discovery.why_blind(model):
            self._stop(problem)
            return
        layout = discovery.lay_out(model, _INNER_MARKS)
        undo = hooks.around(model, self._hook(self._on_forward), self._hook(self._on_output))
        undo.append(model.register_state_dict_pre_hook(self._hook(self._on_pause)).remove)
        for slot, layer in enumerate(layout.layers, 1):
            undo += hooks.around(layer, self._hook(self._on_layer, slot))
        for slot, parameter in enumerate(layout.parameters, 1):
            hook = self._hook(self._on_gradient, slot)
            undo.append(parameter.register_post_accumulate_grad_hook(hook).remove)
        self._undo, self._model = undo, weakref.ref(model)
        self._has_gradients = bool(layout.parameters)
        gradients, layers = (range(1, 1 + len(x)) for x in (layout.parameters, layout.layers))
        self._slots = (_START, *layers, _FORWARD_END, *gradients)
        # With offloading, the parameters rest on the CPU and the compute is on the GPU.
        if (
            isinstance(self._clock, HostClock)
            and (first := next(model.parameters(), None)) is not None
        ):
            self._clock = self._make_clock(first.device)

    def _unwatch(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._model, self._optimizers = lambda: None, {}

    def _mark(self) -> None:
        if self._manual_marks is None:
            self._unwatch()
            self._manual_marks = 0
        if self._manual_marks < _MOST_MANUAL_MARKS:
            self._clock.stamp(self._manual_marks)
            self._manual_marks += 1
            self._slots = tuple(range(self._manual_marks))

    def _step(self) -> None:
        self._manual_steps = True
        if self._manual_marks:
            self._end_marked_step()
        elif self._passes.is_open:
            self._close(self._passes.end_at_optimizer())

    def _end_marked_step(self) -> None:
        self._clock.stamp(END)
        self._manual_marks = 0
        self._passes.count()
        self._close(self._passes.end_at_optimizer())

    def _on_optimizer(self, optimizer: Any, *_: object) -> None:
        if self._manual_steps:
            return
        if self._manual_marks is not None:
            if self._manual_marks:
                self._end_marked_step()
            return
        self._idle_steps += 1
        if self._idle_steps == _IDLE_STEPS and not self._is_chosen:  # Another model has its turn.
            self._unwatch()
        if id(optimizer) not in self._optimizers or self._model() is None:
            self._meet(optimizer)
        if self._optimizers.get(id(optimizer)) and self._passes.is_open:
            self._close(self._passes.end_at_optimizer())

    def _meet(self, optimizer: Any) -> None:
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        # No model has any of an optimizer's own copies, as mixed precision sometimes keeps.
        if self._model() is None and self._searches < _SEARCHES:
            self._searches += 1
            if (found := discovery.find_model(trained)) is not None:
                self._searches = 0
                self._watch(found)
                self._passes.number += 1
        if (model := self._model()) is not None:
            self._optimizers[id(optimizer)] = self._is_chosen or discovery.owns(model, trained)
        elif self._searches == _SEARCHES:
            self._stop(
                "no DDP or FSDP model has the optimizer's parameters; "
                "call raypower.watch(model), or raypower.mark() and raypower.step()"
            )

    def _on_forward(self, *_: object) -> None:
        if self._in_backward:
            if torch._C._current_graph_task_id() != -1:  # Activation checkpointing runs it again.
                return
            # The last backward pass raised, and the loop went on.
            self._in_backward = False
            self._passes.pause()
        self._in_forward = torch.is_grad_enabled()
        if not self._in_forward:
            self._passes.pause()
            return
        if self._passes.is_full:
            self._close(self._passes.end_unstepped())
        if self._passes.begin():
            self._clock.stamp(_START)
        elif self._passes.is_last:
            self._clock.stamp(_PASS_START)

    def _on_layer(self, slot: int, *_: object) -> None:
        if self._in_forward and self._passes.is_last:
            self._clock.stamp(slot)

    def _on_output(self, _model: object, _inputs: object, output: object) -> None:
        if not self._in_forward:
            return
        self._in_forward = False
        if self._passes.is_last:
            self._clock.stamp(_FORWARD_END)
        for tensor in itertools.islice(_differentiable(output), _OUTPUTS_HOOKED):
            tensor.register_hook(self._on_output_hook)

    def _on_output_gradient(self, _gradient: object) -> None:
        if not self._in_backward:
            self._in_backward = True
            # The framework's own final callback waits for its reductions. One that is queued by
            # another callback runs after all that were queued during the pass, and so after that.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(functools.partial(queue, self._hook(self._on_reduced)))

    def _on_gradient(self, slot: int, _parameter: object) -> None:
        if self._passes.is_last:
            self._clock.stamp(slot)

    def _on_reduced(self) -> None:
        self._in_backward = False
        if self._passes.is_last:
            self._clock.stamp(END)
        self._passes.count()

    def _on_pause(self, *_: object) -> None:
        self._passes.pause()

    def _close(self, passes: int | None) -> None:
        """`passes` is None for a step that is not to be taken for a usual one."""
        began_s, self._began_s, self._in_backward = self._began_s, time.monotonic(), False
        self._idle_steps = 0
        tag = passes and _Tag(self._passes.number, began_s, passes, self._slots)
        for known, times_s in self._clock.close(tag):
            marks_s = tuple(times_s.get(slot, math.nan) for slot in known.slots)
            phases_s = self._phases_s(known.passes, times_s)
            self._emit(Step(known.number, known.began_s, times_s[END], marks_s, phases_s))

    def _phases_s(
        self, passes: int, times_s: Times
    ) -> tuple[float | None, float | None, float | None]:
        """Only the last pass is timed, and stands for the others."""
        if _FORWARD_END not in times_s:
            return None, None, None
        forward_end_s = times_s[_FORWARD_END]
        forward_s = forward_end_s - times_s.get(_PASS_START, times_s.get(_START, math.nan))
        gradients_s = [at_s for slot, at_s in times_s.items() if slot > 0 and self._has_gradients]
        ready_s = max(gradients_s, default=times_s[END])
        wait_s = times_s[END] - ready_s if gradients_s else None
        return passes * forward_s, passes * (ready_s - forward_end_s), wait_s


def _differentiable(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        if output.grad_fn is not None:
            yield output
        return
    if isinstance(output, Mapping):
        output = list(output.values())
    elif dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    if isinstance(output, list | tuple):
        for part in output:
            yield from _differentiable(part)
