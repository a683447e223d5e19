"""Times a job that has tensor, context or expert parallelism, and no pipeline."""

from collections.abc import Sequence

from torch import nn

from raypower.probe.adapters.base import Adapter
from raypower.probe.hybrid.groups import Groups, splitting
from raypower.probe.hybrid.reading import PassStamps
from raypower.probe.hybrid.timer import Context, Timer
from raypower.probe.timeline import WorkReader
from raypower.protocol.blindness import Blindness


class PassTimer(Timer):
    """A `Watcher` tells it of the model's passes. It times the first gaps of each step.

    A step ends with its last backward pass.
    """

    def __init__(self, context: Context, adapter: Adapter, modules: Sequence[nn.Module]) -> None:
        expected = {*adapter.groups, *splitting(modules)}
        super().__init__(context, Blindness.GROUPS, Groups(expected, adapter.hides_collectives))
        self._had_gaps = False

    def on_forward(self, is_trained: bool) -> None:
        if not is_trained:
            self._passes.pause()
            return
        if self._passes.is_full:
            self._context.on_skip()
        self._begin_passes()
        self._start_pacing()
        if not self._gaps.stretches.are_used_up:
            self._pause_wrappers.put_on()
        self._gaps.start()

    def on_forward_end(self, is_trained: bool) -> None:
        self._pacer.catch_up()
        self._gaps.stop()
        self._pause_wrappers.take_off()
        if not is_trained:
            self._pacer.stop()

    def on_backward(self) -> None:
        self._pacer.catch_up()
        self._start_pacing()

    def on_gradient(self, _slot: int, _parameter: object) -> None:
        self._pacer.catch_up()

    def on_backward_end(self) -> None:
        # The time since the last collective or gradient may have been a wait for the reductions.
        self._pacer.stop()
        if self._passes.is_last:
            self._stamp_end()
        self._passes.count()

    def on_interruption(self, *_: object) -> None:
        self._passes.pause()

    def resume(self, *_: object) -> None:
        super().resume()
        if self._gaps.stretches.are_used_up:
            self._pause_wrappers.take_off()

    def _end_learning(self) -> None:
        super()._end_learning()
        # A rank that sends to another may be a stage of a pipeline that the probe does not know.
        if self._gaps.has_seen_transfer or not self._leaders:
            self._leaders = ()
            self.close()
        self._had_gaps = not self._gaps.are_hidden

    def _work(self, leaders: tuple[int, ...], passes: int) -> WorkReader | None:
        # A rank that has lost its gaps since has other stretches than its peers.
        has_lost_gaps = self._had_gaps and self._gaps.are_hidden
        if has_lost_gaps or not leaders:
            return None
        return PassStamps(leaders, passes, self._gaps.stretches.slots, self._had_gaps).read
