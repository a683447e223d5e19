"""Chooses the microbatches of a step that are timed, and keeps count of their chunks."""

from collections import Counter
from collections.abc import Hashable

from raypower.probe.adapters.pipeline import Chunk, Pass
from raypower.probe.clocks import Clock
from raypower.probe.hybrid.stretches import Slots, Stretches

# Later microbatches are as good, but the wrappers would have to stay on until they come.
_LATEST_FIRST = 4
# With three, a median leaves out one that was disturbed.
_MOST_SAMPLES = 3
# A step times as many microbatches as fit in these stretches, and always one.
_USUAL_STRETCHES = 9
# A microbatch has one for each chunk, and one more for each time that FSDP gathers a layer.
_MOST_STRETCHES = 256
_FIRST_SLOT = 2000


def chosen(microbatches: int, stretches_each: int | None) -> range:
    """The last holds the gradients' reduction, and the first may gather parameters.

    With two there is no choice, and with one nothing can be timed.
    """
    count = 1 if stretches_each is None else _USUAL_STRETCHES // stretches_each
    count = max(1, min(count, _MOST_SAMPLES, microbatches - 2))
    first = min((microbatches - count) // 2, _LATEST_FIRST)
    return range(first, min(first + count, microbatches - 1))


class Samples:
    """One step's stamps of the `chosen` microbatches."""

    def __init__(self, clock: Clock, chosen: range) -> None:
        self.chosen = chosen
        self.stretches = {
            microbatch: Stretches(clock, _FIRST_SLOT + 2 * _MOST_STRETCHES * index, _MOST_STRETCHES)
            for index, microbatch in enumerate(chosen)
        }
        self.timed: Counter[Pass] = Counter()
        self._calls: Counter[tuple[Pass, Hashable]] = Counter()

    @property
    def are_whole(self) -> bool:
        """Whether each microbatch went forward and backward through each part, and was timed."""
        if not self.chosen or any(one.are_used_up for one in self.stretches.values()):
            return False
        parts = sum(kind is Pass.FORWARD for kind, _ in self._calls)
        chunks = parts * len(self.chosen)
        return 0 < chunks == self.timed[Pass.FORWARD] == self.timed[Pass.BACKWARD]

    @property
    def microbatches(self) -> int:
        """As counted so far."""
        counts = (count for (kind, _), count in self._calls.items() if kind is Pass.FORWARD)
        return max(counts, default=0)

    @property
    def slots(self) -> tuple[Slots, ...]:
        return tuple(one.slots for one in self.stretches.values())

    def count(self, kind: Pass, chunk: Chunk) -> int:
        """Returns the chunk's microbatch."""
        calls = self._calls[kind, chunk.part]
        self._calls[kind, chunk.part] = calls + 1
        return calls if chunk.microbatch is None else chunk.microbatch
