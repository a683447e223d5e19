"""One step's timeline: when each GPU arrives at each mark, and when the step ends.

Arrays are `[..., gpu]`, so that many steps can be laid out at once.
"""

from dataclasses import dataclass

import numpy as np

from raypower.arrays import Floats

MARKS = 16
# Shares of a step: the last collective, which nothing hides, and one layer's all-gather.
_LAST_COLLECTIVE = 0.04
_GATHER = 0.3 / MARKS
# While a collective is open its kernel takes this share of the GPU from compute.
_CONTENTION = 0.15


@dataclass(frozen=True, eq=False)
class Timeline:
    """`marks_s` is `[..., gpu, mark]`. `busy_s` is the time for which each GPU computes."""

    marks_s: Floats
    busy_s: Floats
    step_s: Floats


def ddp(start_s: Floats, compute_s: Floats, nominal_s: float) -> Timeline:
    """No GPU waits until the last gradient."""
    marks_s = start_s[..., None] + compute_s[..., None] * np.linspace(0, 1, MARKS)
    return Timeline(marks_s, compute_s, marks_s[..., -1].max(-1) + _LAST_COLLECTIVE * nominal_s)


def fsdp(start_s: Floats, compute_s: Floats, nominal_s: float) -> Timeline:
    """Each layer needs an all-gather, which every GPU joins as it starts the layer before.

    So a leader's gathers stay open longer and slow its compute, and its lead levels off.
    """
    layer_s = compute_s / MARKS
    gather_s = _GATHER * nominal_s
    marks_s = [start_s]
    busy_s = np.zeros_like(compute_s)
    gathered_s = start_s.max(-1, keepdims=True) + gather_s
    for _ in range(MARKS):
        begin_s = np.maximum(marks_s[-1], gathered_s)
        gathered_s = begin_s.max(-1, keepdims=True) + gather_s
        contended_s = np.minimum(gathered_s - begin_s, layer_s / (1 - _CONTENTION))
        spent_s = layer_s + _CONTENTION * contended_s
        busy_s = busy_s + layer_s
        marks_s.append(begin_s + spent_s)
    step_s = marks_s.pop().max(-1) + _LAST_COLLECTIVE * nominal_s
    return Timeline(np.stack(marks_s, axis=-1), busy_s, step_s)
