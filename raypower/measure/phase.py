"""Tells the steps at the baseline's caps from those at the tuned ones."""

from enum import Enum


class Phase(Enum):
    """Which caps a step ran under."""

    TUNED = "tuned"
    BASELINE = "baseline"
    BETWEEN = "between"
