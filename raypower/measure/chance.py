"""How far one GPU can stand out from the others by chance alone."""

import math

# The largest of many normal values almost never exceeds its expectation by this many deviations.
_MARGIN = 3


def largest_z_by_chance(count: int) -> float:
    """In standard deviations, for `count` GPUs."""
    return math.sqrt(2 * math.log(count)) + _MARGIN
