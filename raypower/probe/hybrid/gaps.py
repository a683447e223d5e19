"""Times a rank's own compute between the collectives inside its layers.

A *gap* runs from the end of one wait to the next launch or wait. No peer can hold a rank up there,
and all ranks of a group do the same work in it.
"""

import functools
import logging
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from raypower.probe import collectives
from raypower.probe.clocks import Clock
from raypower.probe.hybrid import functional
from raypower.probe.hybrid.groups import Groups
from raypower.probe.hybrid.stretches import Stretches
from raypower.probe.hybrid.wrappers import Wrappers
from raypower.probe.pacing import Pacer

log = logging.getLogger("raypower")

_FIRST_SLOT = 1000
# They cover up to four layers. This bounds a step's events, and the time that the wrappers are on.
_MOST_GAPS = 8


class Gaps:
    """Stamps a step's first gaps between `start` and `stop`. It learns its groups in one step.

    If its collectives are hidden, or after an error, only pauses end its stretches.
    """

    def __init__(self, clock: Clock, pacer: Pacer, groups: Groups) -> None:
        self._clock = clock
        self._pacer = pacer
        self._groups = groups
        self._thread = threading.get_ident()
        self._wrappers = Wrappers(self._on_error)
        self._is_learning = True
        self._is_in_layers = False
        # Whether the rank has sent to, or received from, a single peer.
        self.has_seen_transfer = False
        self.begin_step()
        try:
            self._wrap()
        except Exception as error:
            self._wrappers.fail(error)

    @property
    def are_hidden(self) -> bool:
        return self._wrappers.is_closed

    def leave_out(self, owner: Any, name: Hashable) -> None:
        """No gap may hold a call of this function."""
        self._wrappers.add(owner, name, self._on_uneven_work, self._on_even_work, is_kept=True)

    def begin_step(self) -> None:
        self.stretches = Stretches(self._clock, _FIRST_SLOT, _MOST_GAPS)
        self._is_sampling = False
        self.pauses = 0
        self._is_launching = False
        self._waits = 0
        self._uneven_calls = 0
        # The width of the tokens that are away at their experts, or 0.
        self._routed_width = 0

    def begin_passes(self) -> None:
        """To learn the groups, or to pace a simulated GPU, it must see every collective."""
        if self._is_learning or self._pacer.is_pacing:
            self._wrappers.is_pinned = True
            self._wrappers.put_on()

    def start(self, *, is_timed: bool = True) -> None:
        self._is_in_layers = True
        self._is_sampling = is_timed and not self.stretches.are_used_up
        if self._is_sampling:
            self._wrappers.put_on()
            self.stretches.begin()

    def stop(self) -> None:
        if not self._is_in_layers:
            return
        self.stretches.end()
        self._is_in_layers = False
        self._is_sampling = False
        self._wrappers.take_off()

    def pause(self) -> None:
        """Until `resume`, any collective is for data parallelism."""
        self.pauses += 1
        self._end()

    def resume(self) -> None:
        self.pauses = max(0, self.pauses - 1)
        self._begin()

    def end_learning(self) -> None:
        self._is_learning = False
        if not self._groups.are_all_seen:
            self.close()
        elif not self._pacer.is_pacing:
            self._wrappers.is_pinned = False
            self._wrappers.take_off()
            self._wrappers.drop_unused()

    def close(self) -> None:
        self._wrappers.close()

    def _wrap(self) -> None:
        add = self._wrappers.add
        # With every wait kept, a collective that is first launched later still ends a gap.
        add(dist.Work, "wait", self._on_wait, self._on_waited, is_kept=True)
        for owner in functional.waits():
            add(owner, functional.CALL, self._on_wait, self._on_waited, is_kept=True)
        for name in collectives.method_names():
            before = functools.partial(self._on_method, name)
            add(dist.ProcessGroup, name, before, self._on_launched)
        for operator in functional.collectives():
            before = functools.partial(self._on_operator, operator)
            after = self._on_blocked if operator.blocks else self._on_launched
            add(operator.owner, functional.CALL, before, after)
        add(torch.cuda.CUDAGraph, "replay", self._on_replay, self._on_waited, is_kept=True)

    def _on_error(self, error: Exception) -> None:
        log.warning(
            "raypower: a group's GPUs are not told apart, as their collectives cannot be timed: "
            "%s: %s",
            type(error).__name__,
            error,
        )
        self._is_launching = False
        self._waits = 0

    def _on_replay(self, *_: object, **__: object) -> bool:
        """A graph's collectives run no Python."""
        if self._is_in_layers:
            self.close()
        return False

    def _on_method(self, name: str, group: dist.ProcessGroup, *args: Any, **_: Any) -> bool:
        if not self._launch(name, args):
            return False
        if self._is_learning and self._is_in_group():
            self._groups.see(group)
        return True

    def _on_operator(self, operator: functional.Operator, *args: Any, **kwargs: Any) -> bool:
        if not self._launch(operator.name, args):
            return False
        if self._is_learning and self._is_in_group():
            self._groups.see(operator.group(args, kwargs))
        if operator.blocks:
            self._pacer.begin_wait()
        return True

    def _launch(self, name: str, arguments: Sequence[Any]) -> bool:
        # A tensor subclass or a dispatch mode launches the same collective once more.
        if self._is_launching or not self._is_the_loops():
            return False
        if self._is_learning:
            self.has_seen_transfer |= collectives.is_transfer(name)
        if not (self._is_in_group() or self._pacer.is_pacing):
            return False
        self._is_launching = True
        self._pacer.catch_up()
        self._end()
        if self._is_sampling and collectives.is_all_to_all(name):
            self._route(_token_width(arguments))
        return True

    def _is_in_group(self) -> bool:
        """Whether a collective that is launched now is a layer's."""
        return self._is_in_layers and not self.pauses

    def _route(self, width: int) -> None:
        """Experts' work varies with the routing, so there is no gap until the tokens are back.

        They leave and return in all-to-alls of one width. Narrower ones carry their weights.
        """
        if width == self._routed_width:
            self._routed_width = 0
        else:
            self._routed_width = max(width, self._routed_width)

    def _on_launched(self, work: object) -> None:
        self._is_launching = False
        # NCCL has run it on the caller's stream, and there is nothing to wait for.
        if work is None:
            self._begin()

    def _on_blocked(self, _result: object) -> None:
        self._pacer.end_wait()
        self._on_launched(None)

    def _on_wait(self, *_: object, **__: object) -> bool:
        if not self._is_the_loops():
            return False
        self._waits += 1
        self._pacer.begin_wait()
        self._end()
        return True

    def _on_waited(self, _result: object) -> None:
        self._waits = max(0, self._waits - 1)
        self._pacer.end_wait()
        self._begin()

    def _on_uneven_work(self, *_: object, **__: object) -> bool:
        self._uneven_calls += 1
        self._pacer.catch_up()
        self._end()
        return True

    def _on_even_work(self, _result: object) -> None:
        self._uneven_calls -= 1
        self._pacer.catch_up()
        self._begin()

    def _begin(self) -> None:
        is_waiting = self.pauses or self._waits or self._is_launching
        is_uneven = self._routed_width or self._uneven_calls
        if self._is_sampling and not (is_waiting or is_uneven) and self._clock.is_on_stream():
            self.stretches.begin()

    def _end(self) -> None:
        if not self._is_sampling:
            return
        self.stretches.end()
        if self.stretches.are_used_up:
            self._is_sampling = False
            self._wrappers.take_off()

    def _is_the_loops(self) -> bool:
        return threading.get_ident() == self._thread or collectives.is_in_backward()


def _token_width(arguments: Sequence[Any]) -> int:
    """It is 0 for an all-to-all that carries no tokens, such as one of their counts."""
    tensor = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
    return int(tensor.shape[-1]) if tensor.is_floating_point() and tensor.ndim > 1 else 0
