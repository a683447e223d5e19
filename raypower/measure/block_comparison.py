"""Compares one block of steps at the baseline's caps with the tuned steps on either side of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raypower.arrays import Flags, Floats
from raypower.measure.step_noise import odd_beyond

# A step's power reading is a mean over 2 s, up to 2 s old, and sent up to 2.5 s after the step.
# So it may show any moment from this long before the step's end, to this long after it.
_LAG_S = 4.0
_LEAD_S = 2.5
# On average it shows this span around the step's end.
_USUAL_LAG_S = 2.5
_USUAL_LEAD_S = 1.0
# A step that is off by more than this takes up too much of a reading for that to be used.
_MOST_EXCESS_S = 0.5
# The draw in a smaller excess is not known. This is its standard deviation, as a share.
_EXCESS_DRAW_ERROR = 0.4
# A block that has this long of readings clear of its edges is judged by those alone.
_CLEAR_S = 4.0
# Otherwise all readings near it are summed, and they show its length with this standard error.
_EDGE_ERROR_S = 0.5
# Readings with gaps may miss the block, so their error is that of at least this many watts a watt.
_LEAST_SLOPE_WITH_GAPS = 0.6
# Readings that show less of a block than this say too little of it.
_LEAST_SHOWN_S = 1.4
# Steps and readings depend on their neighbours, so noise is judged from batches this long.
_BATCH_S = 5.0
_BATCH_STEPS = 3
_FEWEST_BATCHES = 4
_FEWEST_BASELINE_STEPS = 2
# A side with fewer steps than this cannot show a drift.
_FEWEST_SIDE_STEPS = 8
# With tuned steps on one side only, a drift does not cancel. This is its standard deviation as a
# share of the value. GPUs that are still warming up are the usual cause.
_ONE_SIDED_DRIFT = 0.002


class BlockStep(NamedTuple):
    """`cut_w` is how far all caps together were from the baseline's. `power_w` may be NaN.

    A stray step ran under caps that were neither the baseline's nor the tuned ones.
    `excess_s` is how far an odd step's time was from the usual, and is 0 for any other step.
    """

    step_s: float
    power_w: float
    cut_w: float
    is_stray: bool = False
    excess_s: float = 0.0

    @property
    def spoils_readings(self) -> bool:
        """A stall does, and a step that only stops to log does not."""
        return self.is_stray or self.excess_s > _MOST_EXCESS_S


class Effect(NamedTuple):
    """What each watt of cut does, and the standard error of that."""

    value: float
    error: float


class Comparison(NamedTuple):
    """At a cut of `cut_w`: watts saved, the share of time added, and joules saved a second."""

    cut_w: float
    power: Effect
    time: Effect
    energy: Effect


def compare(
    before: Sequence[BlockStep], block: Sequence[BlockStep], after: Sequence[BlockStep]
) -> Comparison | None:
    """The steps are consecutive, and of one workload. None if too few of them can be used."""
    steps = _Steps(before, block, after)
    time = steps.effect_on_time()
    power = steps.effect_on_power()
    if time is None or power is None:
        return None
    baseline_w = power.at_baseline
    added = Effect(time.slope / time.at_baseline, time.error / time.at_baseline)
    saved_w = Effect(-power.slope, power.error)
    # A tuned step draws less, and the baseline would have done its work in less time.
    in_baseline_time = 1 / (1 + added.value * time.cut_w)
    energy = Effect(
        saved_w.value - baseline_w * added.value * in_baseline_time,
        math.hypot(saved_w.error, baseline_w * added.error),
    )
    return Comparison(power.cut_w, saved_w, added, energy)


class _Line(NamedTuple):
    """A value against the cut, through the means of the baseline's steps and the tuned ones."""

    at_baseline: float
    slope: float
    error: float
    cut_w: float


class _Steps:
    def __init__(
        self, before: Sequence[BlockStep], block: Sequence[BlockStep], after: Sequence[BlockStep]
    ) -> None:
        steps = [*before, *block, *after]
        self._step_s, self._power_w, self._cut_w, stray, excess_s = np.array(steps, dtype=float).T
        # Just after a move, a slow step passes for the caps' doing until the next step is seen.
        excess_s = np.maximum(excess_s, _spikes_s(self._step_s))
        self._is_odd = (stray > 0) | (excess_s > 0)
        self._spoils_readings = np.array([step.spoils_readings for step in steps])
        self._excess_share = excess_s / self._step_s
        self._end_s = np.cumsum(self._step_s)
        self._start_s = self._end_s - self._step_s
        self._first = len(before)
        self._last = len(before) + len(block) - 1
        index = np.arange(len(steps))
        self._in_block = (index >= self._first) & (index <= self._last)
        self._is_before = index < self._first
        # Caps land in the middle of a step, which is counted under those that it had for longer.
        self._is_edge = np.isin(index, [self._first - 1, self._first, self._last, self._last + 1])

    def effect_on_time(self) -> _Line | None:
        usable = ~(self._is_odd | self._is_edge)
        in_block = usable & self._in_block
        return self._fit(self._step_s, self._cut_w, in_block, usable & ~self._in_block)

    def effect_on_power(self) -> _Line | None:
        from_s = self._start_s[self._first]
        to_s = self._end_s[self._last]
        usable = ~(np.isnan(self._power_w) | self._may_be_spoiled())
        # A sensor that never moves, though the caps do, is stuck.
        if not usable.any() or np.ptp(self._power_w[usable]) == 0:
            return None
        is_near = (self._end_s + _LEAD_S > from_s) & (self._end_s - _LAG_S < to_s)
        is_near |= self._is_edge
        is_clear = (self._end_s - _LAG_S >= from_s) & (self._end_s + _LEAD_S <= to_s)
        is_clear &= usable & ~self._is_edge
        tuned = usable & ~is_near
        if self._step_s[is_clear].sum() >= _CLEAR_S:
            return self._fit_power(self._cut_w, is_clear, tuned)
        # A lag moves the block's extra energy to later readings, and their sum still has it all.
        near = usable & is_near
        sensed_cut_w = self._sensed(self._cut_w)
        line = self._fit_power(sensed_cut_w, near, tuned)
        if line is None:
            return None
        shown_s = float((1 - sensed_cut_w[near] / line.cut_w) @ self._step_s[near])
        if shown_s < _LEAST_SHOWN_S:
            return None
        slope = abs(line.slope)
        edges = 1
        if (is_near & ~usable).any():
            slope = max(slope, _LEAST_SLOPE_WITH_GAPS)
            # Each end of a gap in those readings is one more edge whose place is not known.
            edges = int(np.count_nonzero(np.diff(near, prepend=False, append=False)))
        edge_error = slope * _EDGE_ERROR_S * math.sqrt(edges) / shown_s
        return line._replace(error=math.hypot(line.error, edge_error))

    def _may_be_spoiled(self) -> Flags:
        """The first readings count too, as they may show whatever came before these steps."""
        shows = self._end_s < _LAG_S
        for index in np.flatnonzero(self._spoils_readings):
            has_begun = self._end_s + _LEAD_S > self._start_s[index]
            shows |= has_begun & (self._end_s - _LAG_S < self._end_s[index])
        return shows

    def _sensed(self, values: Floats) -> Floats:
        """The mean of the steps' values over the span that each step's reading usually shows."""
        times_s = np.concatenate([[0.0], self._end_s])
        sums = np.concatenate([[0.0], np.cumsum(values * self._step_s)])
        from_s = np.maximum(self._end_s - _USUAL_LAG_S, 0.0)
        to_s = np.minimum(self._end_s + _USUAL_LEAD_S, times_s[-1])
        within = np.interp(to_s, times_s, sums) - np.interp(from_s, times_s, sums)
        return np.asarray(within / (to_s - from_s))

    def _fit_power(self, cut_w: Floats, block: Flags, tuned: Flags) -> _Line | None:
        """The error grows if odd steps take up more of one group's readings than of the other's."""
        line = self._fit(self._power_w, cut_w, block, tuned)
        if line is None:
            return None
        excess_share = self._sensed(self._excess_share)
        imbalance = excess_share[block].mean() - excess_share[tuned].mean()
        error_w = _EXCESS_DRAW_ERROR * line.at_baseline * imbalance
        contrast_w = line.cut_w - cut_w[block].mean()
        return line._replace(error=math.hypot(line.error, error_w / contrast_w))

    def _fit(self, values: Floats, cut_w: Floats, block: Flags, tuned: Flags) -> _Line | None:
        batch = max(_BATCH_STEPS, math.ceil(_BATCH_S / np.median(self._step_s)))
        if block.sum() < _FEWEST_BASELINE_STEPS or tuned.sum() < _FEWEST_BATCHES * batch:
            return None
        tuned_cut_w = float(cut_w[tuned].mean())
        contrast_w = tuned_cut_w - float(cut_w[block].mean())
        if contrast_w <= 0:
            return None
        slope = float(values[tuned].mean() - values[block].mean()) / contrast_w
        level = values - slope * cut_w
        at_baseline = float(level[block].mean())
        # The block's own scatter counts if it is the wider, as when the job changed inside it.
        step_variance = max(_long_run_variance(level[tuned], batch), _excess(level, block, cut_w))
        variance = step_variance * (1 / block.sum() + 1 / tuned.sum())
        variance += self._drift(level, tuned) ** 2
        return _Line(at_baseline, slope, math.sqrt(variance) / contrast_w, tuned_cut_w)

    def _drift(self, level: Floats, tuned: Flags) -> float:
        """How far the job's own changes may have moved the block from the tuned steps' mean."""
        before = level[tuned & self._is_before]
        after = level[tuned & ~self._is_before]
        if min(len(before), len(after)) >= _FEWEST_SIDE_STEPS:
            return abs(float(before.mean() - after.mean())) / 2
        earlier, later = np.array_split(level[tuned], 2)
        return math.hypot(earlier.mean() - later.mean(), _ONE_SIDED_DRIFT * later.mean())


def _spikes_s(step_s: Floats) -> Floats:
    """How much longer each step is than both of its neighbours, or 0 if chance explains that."""
    spikes_s = np.zeros(len(step_s))
    neighbour_s = np.maximum(step_s[:-2], step_s[2:])
    if len(neighbour_s):
        tolerance = odd_beyond(np.abs(np.diff(np.log(step_s))).tolist())
        is_spike = np.log(step_s[1:-1] / neighbour_s) > tolerance
        spikes_s[1:-1] = np.where(is_spike, step_s[1:-1] - neighbour_s, 0.0)
    return spikes_s


def _long_run_variance(values: Floats, batch: int) -> float:
    """The variance of the mean of many of these values, times their number."""
    sums = np.convolve(values - values.mean(), np.ones(batch), mode="valid")
    of_batches = float(np.mean(sums**2)) / batch / (1 - batch / len(values))
    return max(of_batches, float(values.var(ddof=1)))


def _excess(level: Floats, block: Flags, cut_w: Floats) -> float:
    """The variance within a block. Readings across its edges differ by design, so they give 0."""
    return 0.0 if cut_w[block].any() else float(level[block].var(ddof=1))
