"""The evidence on what the caps save while a job's workload and its baseline stay the same."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

from raypower.measure.block_comparison import BlockStep, Comparison, Effect, compare

# A block is compared with tuned steps on each side that last this long and are this many.
_SIDE_S = 45.0
_SIDE_STEPS = 60
# No more steps than this are kept of a side or a block.
_MOST_STEPS = 2000
# Cuts are counted in bins of this width in ln(watts).
_BIN_WIDTH = 0.02
# What a watt of cut saves wanders by about this many watts, so no comparison outweighs all others.
_WANDER = 0.05


class Pool(NamedTuple):
    """Sums over comparisons, for their weighted mean and its error."""

    size: int = 0
    weight: float = 0.0
    values: float = 0.0
    squares: float = 0.0
    variances: float = 0.0

    def plus(self, effect: Effect, weight: float) -> "Pool":
        return Pool(
            self.size + 1,
            self.weight + weight,
            self.values + weight * effect.value,
            self.squares + weight * effect.value**2,
            self.variances + (weight * effect.error) ** 2,
        )

    def mean(self) -> Effect:
        """Comparisons that scatter more than their errors allow give the error by their scatter."""
        value = self.values / self.weight
        variance = self.variances / self.weight**2
        if self.size > 1:
            scatter = self.squares / self.weight - value**2
            variance = max(variance, scatter / (self.size - 1))
        return Effect(value, math.sqrt(variance))


class Evidence(NamedTuple):
    """The comparisons so far. `blocks` counts those with a block that the controller asked for."""

    blocks: int = 0
    log_cut: Pool = Pool()
    power: Pool = Pool()
    time: Pool = Pool()
    energy: Pool = Pool()

    def plus(self, comparison: Comparison | None, was_asked: bool) -> "Evidence":
        if comparison is None:
            return self
        weight = 1 / (comparison.energy.error**2 + _WANDER**2)
        return Evidence(
            self.blocks + was_asked,
            self.log_cut.plus(Effect(math.log(comparison.cut_w), 0.0), weight),
            self.power.plus(comparison.power, weight),
            self.time.plus(comparison.time, weight),
            self.energy.plus(comparison.energy, weight),
        )


class Workload:
    """`level` is its usual ln(step time), and `baseline_w` the sum of its baseline's caps.

    `cut_j` is the watts cut from the caps, times the seconds for which they were.
    """

    def __init__(self, level: float, baseline_w: float) -> None:
        self.level = level
        self.baseline_w = baseline_w
        self.cut_j = 0.0
        self._cut_j_by_bin: defaultdict[int, float] = defaultdict(float)
        self._evidence = Evidence()
        self._before: deque[BlockStep] = deque()
        self._block: deque[BlockStep] = deque(maxlen=_MOST_STEPS)
        self._after: list[BlockStep] = []
        self._was_asked = False

    def see(self, step: BlockStep, is_asked: bool) -> None:
        """`is_asked` says that the step is of a block that the controller asked for."""
        if step.cut_w:
            self._count(step)
            self._see_tuned(step)
            return
        if self._after:
            self._end_comparison()
        if len(self._block) == _MOST_STEPS:
            self._before.clear()
        self._block.append(step)
        self._was_asked |= is_asked

    def interrupt(self) -> None:
        """The next step will not follow the last."""
        self._end_comparison()
        self._before.clear()

    def evidence(self) -> Evidence:
        """It includes the latest block, even if more tuned steps are to be compared with that."""
        if not self._block:
            return self._evidence
        block = list(self._block)
        if not (self._was_asked or self._before):
            # At the start of a job or of a new budget, temperatures have yet to settle.
            block = block[len(block) // 2 :]
        return self._evidence.plus(compare(self._before, block, self._after), self._was_asked)

    def unlike_j(self, log_cut: float) -> float:
        """`cut_j`, with each step weighted from 0 to 1 by how far its cut was from this one."""
        return sum(
            cut_j * min(abs(index * _BIN_WIDTH - log_cut), 1.0)
            for index, cut_j in self._cut_j_by_bin.items()
        )

    def _count(self, step: BlockStep) -> None:
        # GPUs wait through a stall, so it saves no more than a usual step.
        step_s = min(step.step_s, math.exp(self.level)) if step.spoils_readings else step.step_s
        cut_j = step.cut_w * step_s
        self.cut_j += cut_j
        self._cut_j_by_bin[round(math.log(step.cut_w) / _BIN_WIDTH)] += cut_j

    def _see_tuned(self, step: BlockStep) -> None:
        if self._block:
            self._after.append(step)
            if len(self._after) >= self._side_steps():
                self._end_comparison()
            return
        self._before.append(step)
        while len(self._before) > self._side_steps():
            self._before.popleft()

    def _side_steps(self) -> int:
        steps = max(_SIDE_STEPS, _SIDE_S / math.exp(self.level), len(self._block))
        return math.ceil(min(steps, _MOST_STEPS))

    def _end_comparison(self) -> None:
        self._evidence = self.evidence()
        self._before = deque(self._after)
        self._block.clear()
        self._after = []
        self._was_asked = False
