"""When a pipeline's passes end: each waits for its stage to be free, and for its input."""

import graphlib
from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats, Indices
from raypower.sim import schedules
from raypower.sim.schedules import Pass, ScheduleName


class _Wave(NamedTuple):
    """Passes that wait only for those of earlier waves. Number 0 stands for no pass."""

    passes: slice
    previous: Indices
    source: Indices


class Pipeline:
    """Arrays have a column for each run, so that many replicas and steps are laid out at once.

    `send_s` is how long a pass's output takes to reach another stage.
    """

    def __init__(
        self, schedule: ScheduleName, stages: int, microbatches: int, send_s: float
    ) -> None:
        self._stages = stages
        self._send_s = send_s
        last_chunk = stages * schedules.chunks_per_stage(schedule) - 1
        needs: dict[Pass, tuple[Pass | None, Pass | None]] = {}
        for stage in range(stages):
            own = schedules.order(schedule, stage, stages, microbatches)
            for previous, one in zip([None, *own], own, strict=False):
                needs[one] = (previous, _source_of(one, last_chunk))

        sorter = graphlib.TopologicalSorter({one: filter(None, own) for one, own in needs.items()})
        sorter.prepare()
        numbers: dict[Pass | None, int] = {None: 0}
        self._waves = []
        while sorter.is_active():
            ready = sorter.get_ready()
            first = len(numbers)
            numbers.update({one: first + index for index, one in enumerate(ready)})
            previous_numbers, source_numbers = np.array(
                [[numbers[need] for need in needs[one]] for one in ready]
            ).T
            self._waves.append(_Wave(slice(first, len(numbers)), previous_numbers, source_numbers))
            sorter.done(*ready)
        passes = list(filter(None, numbers))
        self._stage = np.array([0, *(one.chunk % stages for one in passes)])
        self._microbatch = np.array([0, *(one.microbatch for one in passes)])
        shares = [0.0, *(schedules.share_of(one, schedule) for one in passes)]
        self._share = np.array(shares)[:, None] / microbatches

    def time_s(self, stage_s: Floats, length: Floats) -> Floats:
        """`stage_s` is `[stage, run]`: a stage's time for all microbatches, were they of length 1.

        `length` is `[microbatch, run]`.
        """
        return np.asarray(self._ends_s(stage_s, length).max(axis=0))

    def longest_path(self, stage_s: Floats, length: Floats) -> tuple[Floats, Floats]:
        """`time_s`, and its derivative by `stage_s`."""
        ends_s = self._ends_s(stage_s, length)
        runs = np.arange(ends_s.shape[1])
        on_path = np.zeros(ends_s.shape, dtype=bool)
        on_path[ends_s.argmax(axis=0), runs] = True
        for passes, previous, source in reversed(self._waves):
            is_starved = ends_s[source] + self._send_s > ends_s[previous]
            on_path[source] |= on_path[passes] & is_starved
            on_path[previous] |= on_path[passes] & ~is_starved
        of_stage = np.arange(self._stages)[:, None] == self._stage
        return ends_s.max(axis=0), of_stage @ (on_path * self._share * length[self._microbatch])

    def _ends_s(self, stage_s: Floats, length: Floats) -> Floats:
        ends_s: Floats = self._share * stage_s[self._stage] * length[self._microbatch]
        # So that a pass with no input to wait for does not wait for a send either.
        ends_s[0] = -self._send_s
        for passes, previous, source in self._waves:
            ends_s[passes] += np.maximum(ends_s[previous], ends_s[source] + self._send_s)
        return ends_s


def _source_of(one: Pass, last_chunk: int) -> Pass | None:
    """The pass on another chunk whose output this one takes."""
    if one.kind == "forward" and one.chunk > 0:
        return one._replace(chunk=one.chunk - 1)
    if one.kind == "backward" and one.chunk < last_chunk:
        return one._replace(chunk=one.chunk + 1)
    return None
