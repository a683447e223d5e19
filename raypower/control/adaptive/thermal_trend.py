"""Notices a GPU that heats up by itself, as when its fan fails, before its pace shows much."""

import numpy as np

from raypower.arrays import Flags, Floats
from raypower.measure.reading import Reading

_RISE_C = 4.0
# About what a raise of the cap adds, for each unit of ln(cap).
_RAISE_C = 60.0
# Of a quick mean and a slow one.
_RATES = np.array([[0.6], [0.04]])


class ThermalTrend:
    def __init__(self, count: int) -> None:
        self._means_c: Floats = np.full((2, count), np.nan)
        self._cap_w: Floats = np.full(count, np.inf)

    def rising(self, reading: Reading) -> Flags:
        """Take one step. Returns the GPUs that warm faster than their caps or peers explain."""
        self._means_c[1] += _RAISE_C * np.log(np.maximum(reading.cap_w / self._cap_w, 1))
        self._cap_w = reading.cap_w
        means_c = self._means_c + _RATES * (reading.temp_c - self._means_c)
        self._means_c = np.where(np.isnan(means_c), reading.temp_c, means_c)
        rise_c = np.nan_to_num(self._means_c[0] - self._means_c[1])
        return np.asarray(rise_c - max(0.0, rise_c.mean()) > _RISE_C)
