"""Turns a hardware energy counter, which wraps, restarts and sticks, into one that only rises."""


class EnergyCounter:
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
