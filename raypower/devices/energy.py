"""Hardware energy counters, which wrap, restart, stick, and on some parts run at a wrong rate."""

# Over many readings a sound counter agrees with the power sensor to within this share.
_AGREEMENT = 0.25
# A smaller disagreement than that is worth a warning, once this many readings show it.
_SUSPECT_SHARE = 0.1
_SUSPECT_COMPARISONS = 30
# Each reading's weight in that comparison fades by this factor with every later one.
_FADING = 0.98


class EnergyCounter:
    """Turns a raw counter into one that only rises."""

    def __init__(self, wraps_at_j: float | None = None) -> None:
        self._wraps_at_j = wraps_at_j
        self._raw_j: float | None = None
        self._lost_j = 0.0

    def count(self, raw_j: float | None) -> float | None:
        """The total so far. None if the counter is missing or has not moved: no chip draws 0 W."""
        if raw_j is None or raw_j == self._raw_j:
            return None
        if self._raw_j is not None and raw_j < self._raw_j:
            # A counter with no known range went back to zero with its driver.
            self._lost_j += self._wraps_at_j or self._raw_j
        self._raw_j = raw_j
        return self._lost_j + raw_j


class CounterCheck:
    """Compares a counter with its device's power sensor. With no sensor, the counter is trusted."""

    def __init__(self) -> None:
        # (when, joules)
        self._last: tuple[float, float] | None = None
        self._counted_w = 0.0
        self._sensed_w = 0.0
        self.comparisons = 0
        # Once it is not, it must agree closely to be so again.
        self.is_sound = True

    @property
    def is_suspect(self) -> bool:
        return not self._agrees(_SUSPECT_SHARE) and self.comparisons >= _SUSPECT_COMPARISONS

    def mean_w(self, energy_j: float | None, power_w: float | None, now_s: float) -> float | None:
        """Take a reading of both. Returns the counter's mean draw since the last, if it has one."""
        last = self._last
        self._last = None if energy_j is None else (now_s, energy_j)
        if last is None or energy_j is None or now_s <= last[0] or energy_j <= last[1]:
            return None
        mean_w = (energy_j - last[1]) / (now_s - last[0])
        if power_w:
            self.comparisons += 1
            self._counted_w = _FADING * self._counted_w + mean_w
            self._sensed_w = _FADING * self._sensed_w + power_w
            self.is_sound = self._agrees(_AGREEMENT if self.is_sound else _SUSPECT_SHARE)
        return mean_w

    def _agrees(self, share: float) -> bool:
        return abs(self._counted_w - self._sensed_w) <= share * self._sensed_w
