"""What the timing of a pipeline's chunks shares with that of a whole model's passes."""

from collections.abc import Callable
from typing import NamedTuple

from raypower.probe.clocks import END, Clock
from raypower.probe.hybrid import data_parallel
from raypower.probe.hybrid.gaps import Gaps
from raypower.probe.hybrid.groups import Groups
from raypower.probe.hybrid.wrappers import Wrappers
from raypower.probe.pacing import Pacer
from raypower.probe.passes import Passes
from raypower.probe.timeline import WorkReader
from raypower.protocol.blindness import Blindness


class Context(NamedTuple):
    """What the probe lends. `on_skip` ends a step that had no optimizer's step."""

    clock: Clock
    pacer: Pacer
    on_skip: Callable[[], None]
    on_error: Callable[[Exception], None]


class Outcome(NamedTuple):
    """A step that is to be reported. With no `work`, only its time is."""

    work: WorkReader | None


class Timer:
    """Stamps one hybrid step after another. The first only shows it the job's groups."""

    def __init__(self, context: Context, blindness: Blindness, groups: Groups) -> None:
        self.blindness = blindness
        self._context = context
        self._clock = context.clock
        self._pacer = context.pacer
        self._passes = Passes()
        self._groups = groups
        self._gaps = Gaps(self._clock, self._pacer, self._groups)
        self._all_wrappers: list[Wrappers] = []
        self._pause_wrappers = self._new_wrappers(may_be_traced=True)
        data_parallel.wrap_waits(self._pause_wrappers, self._pause_unless_paused, self.resume)
        self._leaders: tuple[int, ...] | None = None
        self._has_end = False
        self._had_work = False

    @property
    def has_run(self) -> bool:
        """Whether it has seen training in this step."""
        return self._passes.is_open

    def pause(self, *_: object, **__: object) -> bool:
        """The rank may wait for its data-parallel peers, until `resume`."""
        self._pacer.begin_wait()
        self._gaps.pause()
        return True

    def resume(self, *_: object) -> None:
        self._pacer.end_wait()
        self._gaps.resume()

    def end_step(self, *, has_stepped: bool) -> Outcome | None:
        """None for a step that is not to be taken for a usual one."""
        if not self._has_end:
            self._clock.stamp(END)
        passes = self._passes.end_at_optimizer() if has_stepped else self._passes.end_unstepped()
        if self._leaders is None:
            self._end_learning()
            return None
        work = self._work(self._leaders, passes) if passes else None
        # One step that cannot be read is left out, rather than cost the job its control.
        is_exception = work is None and self._had_work
        if passes:
            self._had_work = work is not None
        return Outcome(work) if passes and not is_exception else None

    def begin_step(self) -> None:
        self._has_end = False
        self._gaps.stop()
        self._gaps.begin_step()

    def close(self) -> None:
        self._gaps.close()
        for wrappers in self._all_wrappers:
            wrappers.close()

    def _pause_unless_paused(self, *_: object, **__: object) -> bool:
        return not self._gaps.pauses and self.pause()

    def _work(self, leaders: tuple[int, ...], passes: int) -> WorkReader | None:
        raise NotImplementedError

    def _end_learning(self) -> None:
        self._leaders = self._groups.leaders
        self._gaps.end_learning()
        self._pause_wrappers.is_pinned = self._pacer.is_pacing
        self._pause_wrappers.take_off()
        self._pause_wrappers.drop_unused()

    def _begin_passes(self) -> None:
        self._has_end = False
        self._gaps.begin_passes()
        if self._leaders is None or self._pacer.is_pacing:
            self._pause_wrappers.is_pinned = True
            self._pause_wrappers.put_on()

    def _stamp_end(self) -> None:
        self._has_end = True
        self._clock.stamp(END)

    def _start_pacing(self, most_s: float | None = None) -> None:
        self._pacer.stop()
        if self._gaps.are_hidden:
            self._pacer.start_unmarked()
        else:
            self._pacer.start(most_s)

    def _new_wrappers(self, *, may_be_traced: bool) -> Wrappers:
        wrappers = Wrappers(self._on_error, may_be_traced=may_be_traced)
        self._all_wrappers.append(wrappers)
        return wrappers

    def _on_error(self, error: Exception) -> None:
        self.close()
        self._context.on_error(error)
