"""One step of a job, as the measurements and the controller are given it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from raypower.protocol.telemetry import Throttle


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """One training step, as all of a job's GPUs saw it.

    `step` counts from the start of the training loop. `marks_s` is `[gpu, mark]`: when each GPU
    arrived at each mark, counted from the end of the previous step's last collective, and NaN
    where missing. The other arrays are `[gpu]`. `cap_w` holds the caps in force during the step,
    which can lag what was asked for. `throttle` holds each GPU's throttle reasons, or None if
    they are not known.

    A hybrid job gives `busy_s` in place of the marks: each GPU's own compute in the step, without
    any wait. `microbatches` is how many pass through each of its pipelines in the step.
    """

    step: int
    step_s: float
    marks_s: ArrayLike | None = None
    cap_w: ArrayLike
    power_w: ArrayLike | None = None
    clock_mhz: ArrayLike | None = None
    temp_c: ArrayLike | None = None
    throttle: Sequence[Collection[Throttle] | None] | None = None
    busy_s: ArrayLike | None = None
    microbatches: int | None = None
