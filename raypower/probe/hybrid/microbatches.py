"""Chooses the microbatches of a step that are timed, and keeps count of their chunks."""

from collections.abc import Hashable

from raypower.probe.adapters.pipeline import Chunk, Pass
from raypower.probe.clocks import Clock
from raypower.probe.hybrid.stretches import Slots, Stretches

# A step times as many microbatches as fit in these stretches, and always one.
_USUAL_STRETCHES = 6
# A microbatch has one for each chunk, and one more for each time that FSDP gathers a layer.
_MOST_STRETCHES = 256
_FIRST_SLOT = 2000
_NO_CHUNKS = dict.fromkeys(Pass, 0)


def choose(microbatches: int, stretches_each: int | None) -> range:
    """The last holds the gradients' reduction, and the first may gather parameters.

    Later ones are as good, but the wrappers would have to stay on until they come.
    With two there is no choice, and with one nothing can be timed.
    """
    count = 1 if stretches_each is None else _USUAL_STRETCHES // stretches_each
    count = max(1, min(count, microbatches - 2))
    first = 1 if microbatches > 2 else 0
    return range(first, min(first + count, microbatches - 1))


class Samples:
    """One step's stamps of the `chosen` ones, in a run of so many `microbatches`.

    `timed` counts the chunks that have been timed, and `has_pauses` says if any had a pause.
    """

    def __init__(self, clock: Clock, microbatches: int, chosen: range) -> None:
        self.microbatches = microbatches
        self.chosen = chosen
        self.stretches: dict[int, Stretches] = {}
        for index, microbatch in enumerate(chosen):
            first_slot = _FIRST_SLOT + 2 * _MOST_STRETCHES * index
            self.stretches[microbatch] = Stretches(clock, first_slot, _MOST_STRETCHES)
        self.timed = _NO_CHUNKS.copy()
        self.has_pauses = False
        self._calls: dict[tuple[Pass, Hashable], int] = {}

    @property
    def are_whole(self) -> bool:
        """Whether each microbatch went forward and backward through each part, and was timed."""
        for one in self.stretches.values():
            if one.are_used_up:
                return False
        chunks = len(self.forwards) * len(self.chosen)
        return 0 < chunks == self.timed[Pass.FORWARD] == self.timed[Pass.BACKWARD]

    @property
    def forwards(self) -> list[int]:
        """How many forward chunks have been seen, for each part."""
        return [count for (kind, _), count in self._calls.items() if kind is Pass.FORWARD]

    @property
    def slots(self) -> list[Slots]:
        return [one.slots for one in self.stretches.values()]

    def count(self, kind: Pass, chunk: Chunk) -> int:
        """Returns the chunk's microbatch."""
        key = (kind, chunk.part)
        calls = self._calls.get(key, 0)
        self._calls[key] = calls + 1
        return calls if chunk.microbatch is None else chunk.microbatch
