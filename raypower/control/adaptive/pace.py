"""Learns how late each GPU is, and how that answers to its cap: a Kalman filter for each GPU."""

import math

import numpy as np

from raypower.arrays import Flags, Floats

# Before any move: the change in lateness for a change in ln(cap), and its standard deviation.
_FIRST_SLOPE, _FIRST_SLOPE_DOUBT = 0.6, 0.4
_SLOPE_RANGE = (0.03, 2.0)
# How far one GPU's answer to a move may be from the common one, as a share of it.
_OWN_ANSWER = 0.3
# With no move and no surprise, it remembers about this many steps.
_MEMORY_STEPS = 300
_OUTLIER = 4.0
_LEAST_NOISE = 1e-4
# A quick and a slow running sum of the misses notice a jump and a creep.
_DECAYS = np.array([[0.7], [0.96]])


class Pace:
    """`lateness` is what each GPU's would be at `log_cap`, and `doubt` is its variance.

    All GPUs share one `slope`, which is learned from what the moves did. It is estimated apart
    from the rest (Friedland's two-stage filter), so a step costs time linear in the GPUs.
    """

    def __init__(self, count: int) -> None:
        self.slope = _FIRST_SLOPE
        self.noise = _LEAST_NOISE**2
        self.lateness: Floats = np.zeros(count)
        self.doubt: Floats = np.ones(count)
        self.log_cap: Floats = np.zeros(count)
        self._slope_doubt = _FIRST_SLOPE_DOUBT**2
        # How each estimate would change with the slope.
        self._leverage: Floats = np.zeros(count)
        self._runs: Floats = np.zeros((len(_DECAYS), count))
        self._previous: Floats | None = None
        self._noise_steps = 0
        # The most that chance makes of one among this many normal values.
        self.chance = math.sqrt(2 * math.log(count)) + 3

    @property
    def knows_noise(self) -> bool:
        return self._noise_steps >= 4

    def forget(self) -> None:
        """After a change of workload. The noise and the slope stay, as first guesses."""
        self.doubt[:] = 1.0
        self._leverage[:] = self._runs[:] = 0.0
        self._slope_doubt = max(self._slope_doubt, (0.4 * self.slope) ** 2)
        self._previous = None
        self._noise_steps = min(self._noise_steps, 5)

    def expect_change(self, gpus: Flags) -> None:
        """Follow these GPUs over a few steps, and not hundreds."""
        self.doubt[gpus] += self.noise / 8

    def move(self, log_cap: Floats, unsure: Floats) -> None:
        """Follow the caps in force. `unsure` is how far each moved, with or without effect."""
        change = log_cap - self.log_cap
        self.log_cap, self._previous = log_cap, None
        self.lateness = self.lateness - self.slope * change
        self._leverage -= change
        self.doubt += (_OWN_ANSWER * self.slope * unsure) ** 2
        # Curves bend, and under FSDP the slope grows as the GPUs draw level.
        stride = float(np.sqrt(np.mean(unsure**2)))
        self._slope_doubt += (self.slope * min(0.5, 8 * stride)) ** 2

    def learn(self, lateness: Floats, usable: Flags) -> Flags:
        """Take one step. Returns which GPUs have plainly changed by themselves."""
        self._learn_noise(np.where(usable, lateness, np.nan))
        if not self.knows_noise:
            return np.zeros(len(usable), dtype=bool)
        self.doubt += self.noise / _MEMORY_STEPS**2
        variance = self.doubt + self.noise
        weight = usable / variance
        miss = _centred(lateness - self.lateness, weight)
        miss = self._learn_slope(miss, weight)

        size = np.clip(miss / np.sqrt(variance), -_OUTLIER, _OUTLIER) * usable
        self._runs = _DECAYS * self._runs + size
        changed: Flags = (np.abs(self._runs) * np.sqrt(1 - _DECAYS**2) > self.chance).any(axis=0)
        if changed.any():
            self.doubt[changed] += miss[changed] ** 2 + self.noise
            self._runs[:, changed] = self._leverage[changed] = 0.0
            variance = self.doubt + self.noise
        limit = _OUTLIER * np.sqrt(variance)
        gain = usable * self.doubt / variance
        self.lateness = self.lateness + gain * np.clip(miss, -limit, limit)
        self.lateness -= self.lateness.mean()
        self.doubt *= 1 - gain
        self._leverage *= 1 - gain
        return changed

    def _learn_slope(self, miss: Floats, weight: Floats) -> Floats:
        leverage = _centred(self._leverage, weight)
        evidence = float(weight @ leverage**2)
        if evidence * self._slope_doubt < 1e-3:
            return miss
        self._slope_doubt = 1 / (1 / self._slope_doubt + evidence)
        slope = self.slope + self._slope_doubt * float(weight @ (leverage * miss))
        # One step, or one odd GPU, must not take it far.
        lowest, highest = max(_SLOPE_RANGE[0], self.slope / 3), min(_SLOPE_RANGE[1], self.slope * 4)
        change = min(max(slope, lowest), highest) - self.slope
        self.slope += change
        self.lateness = self.lateness + change * self._leverage
        return miss - change * leverage

    def _learn_noise(self, lateness: Floats) -> None:
        """From the change between two steps at the same caps, which no wrong estimate enters."""
        previous, self._previous = self._previous, lateness
        if previous is None:
            return
        change = lateness - previous
        change = change[~np.isnan(change)]
        if len(change) < 2:
            # One GPU has no lateness, and so no noise in it.
            self._noise_steps += 1
            return
        squares = (change - change.mean()) ** 2 * len(change) / (len(change) - 1) / 2
        if self.knows_noise:
            squares = np.minimum(squares, _OUTLIER**2 * self.noise)
        self._noise_steps += 1
        share = max(1 / self._noise_steps, 0.03)
        self.noise = max(_LEAST_NOISE**2, self.noise + share * (float(squares.mean()) - self.noise))


def _centred(values: Floats, weight: Floats) -> Floats:
    """Lateness is relative, so what all GPUs have in common cannot be seen."""
    return np.asarray(values - weight @ values / max(weight.sum(), 1e-300))
