"""The rule for when a GPU is held back by its host, as by a slow data loader."""

import numpy as np

from raypower.arrays import Flags, Floats


def usual(values: Floats) -> float:
    """The lower median of those that are known, so that one of two GPUs can stand out."""
    known = values[~np.isnan(values)]
    if not len(known):
        return np.nan
    middle = (len(known) - 1) // 2
    return float(np.partition(known, middle)[middle])


def is_held(
    start_s: Floats, ratio: Floats | float, margin_s: float = 0.0, least_lag_s: Floats | float = 0.0
) -> Flags:
    """Which GPUs began their step too late for their own speed to explain.

    The optimizer runs before the first mark, so a slow GPU starts late too, but only by a `ratio`.
    A held GPU starts more than `margin_s` after that, and more than `least_lag_s` after the others.
    One step needs wider margins than a median of many does.
    """
    usual_s = usual(start_s)
    return np.asarray((start_s > ratio * usual_s + margin_s) & (start_s - usual_s > least_lag_s))
