"""How far a step's time may be from the usual by chance."""

import statistics
from collections.abc import Iterable

# A step is odd if it is this many standard deviations, and this share, from the usual.
_ODD_Z = 4.5
LEAST_ODD = 0.01
# The median difference between two normal values, in standard deviations of one.
_MEDIAN_DIFFERENCE = 0.954


def odd_beyond(differences: Iterable[float], least_odd: float = LEAST_ODD) -> float:
    """`differences` are the distances in ln(time) between consecutive steps."""
    deviation = statistics.median(differences) / _MEDIAN_DIFFERENCE
    return max(least_odd, _ODD_Z * deviation)
