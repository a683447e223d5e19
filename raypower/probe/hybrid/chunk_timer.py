"""Times a pipeline's stage, by all the chunks of a few microbatches in each step."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from raypower.probe.adapters.pipeline import Chunk, Pass, Pipeline, Plan
from raypower.probe.hybrid import microbatches
from raypower.probe.hybrid.groups import Groups, splitting
from raypower.probe.hybrid.microbatches import Samples
from raypower.probe.hybrid.reading import ChunkStamps
from raypower.probe.hybrid.stretches import Stretches
from raypower.probe.hybrid.timer import Context, Outcome, Timer
from raypower.probe.timeline import WorkReader

_ONLY_PART = Chunk()
# Until a step has been counted, the chunks of a pipeline with no plan are taken to be this many.
_GUESSED_MICROBATCHES = 3


class ChunkTimer(Timer):
    """It is the `Taps` of a pipeline's adapter. A step ends with its last run of the schedule.

    Only the first run of a step is timed, and stands for any others.
    """

    def __init__(self, context: Context, pipeline: Pipeline) -> None:
        expected = {*pipeline.groups, *splitting(pipeline.modules)}
        super().__init__(context, pipeline.blindness, Groups(expected, pipeline.hides_collectives))
        self._stage = pipeline.stage
        self._schedule_wrappers = self._new_wrappers()
        self._chunk_wrappers = {kind: self._new_wrappers() for kind in Pass}
        self._has_plans = False
        self._plan: Plan | None = None
        self._pauses = 0
        # What earlier steps have shown: how many stretches a microbatch has, and how many chunks
        # of each pass are timed in a run of this many microbatches.
        self._stretches_each: int | None = None
        self._known: tuple[int, range] | None = None
        self._known_chunks: Counter[Pass] = Counter()
        self._microbatches = _GUESSED_MICROBATCHES
        # A simulated GPU's compute in the last chunk of each pass and part.
        self._computed_s: dict[tuple[Pass, Hashable], float] = {}
        self.begin_step()

    def tap(self, pipeline: Pipeline) -> None:
        pipeline.tap(self)
        self._schedule_wrappers.put_on()
        if not self._has_plans:
            self._put_chunk_wrappers_on(are_pinned=True)

    def schedule(self, owner: Any, name: Hashable, plan: Callable[..., Plan]) -> None:
        self._has_plans = True
        before = functools.partial(self._on_run, plan)
        self._schedule_wrappers.add(owner, name, before, self._on_run_end)

    def chunk(
        self, owner: Any, name: Hashable, kind: Pass, locate: Callable[..., Chunk] | None = None
    ) -> None:
        before = functools.partial(self._on_chunk, kind, locate)
        self._chunk_wrappers[kind].add(owner, name, before, self._on_chunk_end)

    def data_parallel_wait(self, owner: Any, name: Hashable) -> None:
        self._pause_wrappers.add(owner, name, self.pause, self.resume)

    def uneven_work(self, owner: Any, name: Hashable) -> None:
        self._gaps.leave_out(owner, name)

    def pause(self, *_: object, **__: object) -> bool:
        super().pause()
        self._pauses += 1
        if self._timed:
            self._timed.end()
        return True

    def resume(self, *_: object) -> None:
        self._pauses = max(0, self._pauses - 1)
        if self._timed and not self._pauses:
            self._timed.begin()
        super().resume()

    def begin_step(self) -> None:
        super().begin_step()
        self._samples: Samples | None = None
        self._all_microbatches = 0
        self._running: tuple[Pass, Hashable] | None = None
        self._timed: Stretches | None = None
        self._pauses = 0
        self._is_first_run = False
        # Whether chunks have overlapped, or were not as many as was thought.
        self._is_muddled = False

    def end_step(self, *, has_stepped: bool) -> Outcome | None:
        samples = self._samples
        if samples and not self._has_plans:
            self._is_muddled |= samples.microbatches != self._microbatches
            self._microbatches = samples.microbatches
            self._all_microbatches = samples.microbatches
        outcome = super().end_step(has_stepped=has_stepped)
        self._known = None
        if samples and samples.are_whole:
            self._stretches_each = self._stretches_each or samples.slots[0].stretches
            self._known = (self._microbatches, samples.chosen)
            self._known_chunks = samples.timed
        return outcome

    def _on_run(self, plan_of: Callable[..., Plan], /, *args: Any, **kwargs: Any) -> bool:
        if self._plan:  # A subclass has called its base's.
            return False
        plan = plan_of(*args, **kwargs)
        self._plan = plan
        if not plan.is_training:
            self._passes.pause()
            return True
        if self._passes.is_full:
            self._context.on_skip()
        if self._samples is None:
            self._microbatches = plan.microbatches
        self._all_microbatches += plan.microbatches
        samples = self._begin_run()
        knows_chunks = self._known == (self._microbatches, samples.chosen)
        if self._is_first_run or self._pacer.is_pacing:
            self._put_chunk_wrappers_on(are_pinned=self._pacer.is_pacing or not knows_chunks)
        return True

    def _begin_run(self) -> Samples:
        self._passes.count()
        self._begin_passes()
        self._is_first_run = self._samples is None
        if self._samples is None:
            chosen = microbatches.chosen(self._microbatches, self._stretches_each)
            self._samples = Samples(self._clock, chosen)
        return self._samples

    def _put_chunk_wrappers_on(self, *, are_pinned: bool) -> None:
        for kind, wrappers in self._chunk_wrappers.items():
            wrappers.is_pinned = are_pinned
            if are_pinned or self._known_chunks[kind]:
                wrappers.put_on()

    def _on_run_end(self, _result: object) -> None:
        was_training = self._plan and self._plan.is_training
        self._plan = None
        for wrappers in self._chunk_wrappers.values():
            wrappers.is_pinned = False
            wrappers.take_off()
        # An optimizer that steps inside the schedule has ended the step already.
        if was_training and self._passes.is_open:
            self._stamp_end()

    def _on_chunk(
        self, kind: Pass, locate: Callable[..., Chunk] | None, /, *args: Any, **kwargs: Any
    ) -> bool:
        samples = self._samples if self._has_plans else self._samples_with_no_plan(kind)
        if samples is None:
            return False
        if self._running:
            self._is_muddled = True
            return False
        chunk = locate(*args, **kwargs) if locate else _ONLY_PART
        microbatch = samples.count(kind, chunk)
        timed = samples.stretches.get(microbatch) if self._is_first_run else None
        if timed is None and not self._pacer.is_pacing:
            return False
        self._running = (kind, chunk.part)
        if self._pacer.is_pacing:
            # The last may hold a wait that cannot be seen. It is paced as the one before it.
            is_last = (microbatch + 1) % self._microbatches == 0
            self._start_pacing(self._computed_s.get(self._running, 0.0) if is_last else None)
        if timed is not None:
            self._begin_timed(kind, timed, is_first=microbatch == samples.chosen.start)
            samples.timed[kind] += 1
            if samples.timed[kind] == self._known_chunks[kind]:
                self._chunk_wrappers[kind].take_off()
        return True

    def _samples_with_no_plan(self, kind: Pass) -> Samples | None:
        if kind in (Pass.FORWARD, Pass.LOSS) and not torch.is_grad_enabled():
            self._passes.pause()
            return None
        return self._samples or self._begin_run()

    def _begin_timed(self, kind: Pass, timed: Stretches, *, is_first: bool) -> None:
        self._timed = timed
        self._pause_wrappers.put_on()
        timed.begin()
        is_alone = self._leaders == ()
        if is_first and not is_alone and kind in (Pass.FORWARD, Pass.LOSS):
            self._gaps.start(is_timed=kind is Pass.FORWARD)

    def _on_chunk_end(self, _result: object) -> None:
        self._pacer.catch_up()
        if self._timed:
            self._gaps.stop()
            self._timed.end()
            self._pause_wrappers.take_off()
        if self._running:
            self._computed_s[self._running] = self._pacer.stop()
        self._running = None
        self._timed = None

    def _work(self, leaders: tuple[int, ...], passes: int) -> WorkReader | None:
        samples = self._samples
        if samples is None or self._is_muddled or not samples.are_whole:
            return None
        return ChunkStamps(
            stage=self._stage,
            leaders=leaders,
            microbatches=self._microbatches,
            all_microbatches=self._all_microbatches,
            samples=samples.slots,
            gaps=None if self._gaps.are_hidden else self._gaps.stretches.slots,
        ).read
