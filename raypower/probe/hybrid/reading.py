"""From a step's stamps to its `Work`, once the device has reached them."""

import statistics
from typing import NamedTuple

from raypower.probe.clocks import Times
from raypower.probe.hybrid.stretches import Slots
from raypower.protocol.work import Work

# Gaps that add up to less hold no compute, as when all of it overlaps with collectives.
_LEAST_GAPS_S = 1e-4


class PassStamps(NamedTuple):
    """A job with no pipeline. The same stretches of every step stand for the whole."""

    leaders: tuple[int, ...]
    passes: int
    stretches: Slots
    are_gaps: bool

    def read(self, times_s: Times) -> Work | None:
        total_s = self.stretches.total_s(times_s)
        if total_s < _LEAST_GAPS_S:
            return None
        return Work(
            stage=0,
            leaders=self.leaders,
            microbatches=self.passes,
            group_s=total_s,
            own_s=total_s if self.are_gaps else None,
        )


class ChunkStamps(NamedTuple):
    """A pipeline. Each of the `samples` has all the chunks of one microbatch.

    `microbatches` are those of one run of its schedule, and `all_microbatches` those of the step.
    `gaps` is None if they are hidden.
    """

    stage: int
    leaders: tuple[int, ...]
    microbatches: int
    all_microbatches: int
    samples: list[Slots]
    gaps: Slots | None

    def read(self, times_s: Times) -> Work:
        microbatch_s = statistics.median([sample.total_s(times_s) for sample in self.samples])
        group_s = self.all_microbatches * microbatch_s
        return Work(
            stage=self.stage,
            leaders=self.leaders,
            microbatches=self.microbatches,
            group_s=group_s,
            own_s=self._own_s(times_s, group_s),
        )

    def _own_s(self, times_s: Times, group_s: float) -> float | None:
        if self.gaps is None:
            return None
        if not self.leaders:
            return group_s
        gaps_s = self.gaps.total_s(times_s)
        return gaps_s if gaps_s >= _LEAST_GAPS_S else None
