"""Times a pipeline's stage, by all the chunks of a few microbatches in each step."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from raypower.probe.adapters.pipeline import Chunk, Pass, Pipeline, Plan
from raypower.probe.hybrid.groups import Groups, splitting
from raypower.probe.hybrid.microbatches import Samples, choose
from raypower.probe.hybrid.reading import ChunkStamps
from raypower.probe.hybrid.stretches import Stretches
from raypower.probe.hybrid.timer import Context, Outcome, Timer
from raypower.probe.timeline import WorkReader

_ONLY_PART = Chunk()
# Until a step has been counted, a pipeline with no plan is taken to have this many.
_GUESSED_MICROBATCHES = 3


class ChunkTimer(Timer):
    """It is the `Taps` of a pipeline's adapter. A step ends with its last run of the schedule.

    Only the first run of a step is timed, and stands for any others. A run like the last step's
    has its wrappers on only until its samples are taken.
    """

    def __init__(self, context: Context, pipeline: Pipeline, has_groups: bool) -> None:
        """With `has_groups`, the names of the job's meshes say that its layers wait for peers."""
        expected = {*pipeline.groups, *splitting(pipeline.modules)}
        super().__init__(context, pipeline.blindness, Groups(expected, pipeline.hides_collectives))
        self._stage = pipeline.stage
        self._has_groups = has_groups
        self._schedule_wrappers = self._new_wrappers(may_be_traced=True)
        self._chunk_wrappers = {kind: self._new_wrappers(may_be_traced=False) for kind in Pass}
        self._has_plans = False
        self._plan: Plan | None = None
        self._pauses = 0
        self._counted_microbatches = _GUESSED_MICROBATCHES
        self._stretches_each: int | None = None
        # The last step's samples, if they were whole. They are kept if this step's are alike.
        self._precedent: Samples | None = None
        # A simulated GPU's compute in the latest chunk of each pass and part.
        self._computed_s: dict[tuple[Pass, Hashable], float] = {}
        self.begin_step()

    def tap(self, pipeline: Pipeline) -> None:
        pipeline.tap(self)
        self._schedule_wrappers.put_on()
        if not self._has_plans:
            self._pin_chunk_wrappers()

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
        if self._timed and self._samples:
            self._timed.end()
            self._samples.has_pauses = True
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
        self._have_chunks_overlapped = False

    def end_step(self, *, has_stepped: bool) -> Outcome | None:
        samples = self._samples
        is_sound = samples is not None and samples.are_whole and not self._have_chunks_overlapped
        if samples and not self._has_plans:
            self._counted_microbatches = max(samples.forwards, default=1)
            is_sound = is_sound and self._counted_microbatches == samples.microbatches
        self._precedent = samples if is_sound else None
        outcome = super().end_step(has_stepped=has_stepped)
        if self._precedent and self._stretches_each is None:
            gaps = self._gaps.stretches.count if self._leaders else 0
            self._stretches_each = self._precedent.slots[0].stretches + gaps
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
        self._begin_run(plan.microbatches)
        if self._pacer.is_pacing or (self._is_first_run and not self._precedent):
            self._pin_chunk_wrappers()
        elif self._is_first_run and self._precedent:
            for kind, chunks in self._precedent.timed.items():
                if chunks:
                    self._chunk_wrappers[kind].put_on()
        return True

    def _begin_run(self, microbatches: int) -> None:
        self._passes.count()
        self._begin_passes()
        self._all_microbatches += microbatches
        self._is_first_run = self._samples is None
        if not self._is_first_run:
            return
        chosen = choose(microbatches, self._stretches_each)
        self._samples = Samples(self._clock, microbatches, chosen)
        last = self._precedent
        if last and (last.microbatches, last.chosen) != (microbatches, chosen):
            self._precedent = None

    def _pin_chunk_wrappers(self) -> None:
        for wrappers in self._chunk_wrappers.values():
            wrappers.is_pinned = True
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
            self._have_chunks_overlapped = True
            return False
        chunk = locate(*args, **kwargs) if locate else _ONLY_PART
        microbatch = samples.count(kind, chunk)
        is_timed = self._is_first_run and microbatch in samples.stretches
        if not (is_timed or self._pacer.is_pacing):
            return False
        self._running = (kind, chunk.part)
        if self._pacer.is_pacing:
            # The last may hold a wait that cannot be seen. It is paced as the one before it.
            is_last = (microbatch + 1) % samples.microbatches == 0
            self._start_pacing(self._computed_s.get(self._running, 0.0) if is_last else None)
        if is_timed:
            self._begin_timed(samples, kind, microbatch)
        return True

    def _samples_with_no_plan(self, kind: Pass) -> Samples | None:
        if kind in (Pass.FORWARD, Pass.LOSS) and not torch.is_grad_enabled():
            self._passes.pause()
            return None
        if self._samples is None:
            self._begin_run(self._counted_microbatches)
        return self._samples

    def _begin_timed(self, samples: Samples, kind: Pass, microbatch: int) -> None:
        precedent = self._precedent
        samples.timed[kind] += 1
        if precedent and samples.timed[kind] == precedent.timed[kind]:
            self._chunk_wrappers[kind].take_off()
        if precedent is None or precedent.has_pauses:
            self._pause_wrappers.put_on()
        self._timed = samples.stretches[microbatch]
        self._timed.begin()
        may_have_gaps = self._leaders != () and microbatch == samples.chosen.start
        if may_have_gaps and kind in (Pass.FORWARD, Pass.LOSS):
            self._gaps.start(is_timed=kind is Pass.FORWARD)

    def _on_chunk_end(self, _result: object) -> None:
        if self._pacer.is_pacing and self._running:
            self._pacer.catch_up()
            self._computed_s[self._running] = self._pacer.stop()
        if self._timed:
            self._gaps.stop()
            self._timed.end()
            self._pause_wrappers.take_off()
        self._running = None
        self._timed = None

    def _work(self, leaders: tuple[int, ...], passes: int) -> WorkReader | None:
        # The step's samples have just become the precedent, if they are sound.
        samples = self._precedent
        # The waits for a group that was never seen would pass for the rank's own time.
        if samples is None or (self._has_groups and not leaders):
            return None
        return ChunkStamps(
            stage=self._stage,
            leaders=leaders,
            microbatches=samples.microbatches,
            all_microbatches=self._all_microbatches,
            samples=samples.slots,
            gaps=None if self._gaps.are_hidden else self._gaps.stretches.slots,
        ).read
