"""What a controller is given, and what it answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
# What holds a GPU's clock down: its cap, its temperature, or its board or chassis.
Throttle = Literal["power", "thermal", "external"]


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One GPU of a job. `min_w` is its floor, `max_w` its ceiling and `cap_w` the cap as found."""

    id: str
    node: str
    min_w: float
    max_w: float
    cap_w: float

    def __post_init__(self) -> None:
        if not (0 <= self.min_w <= self.max_w < math.inf and 0 < self.cap_w < math.inf):
            raise ValueError(
                f"GPU {self.id} needs finite watts with 0 <= min_w <= max_w and cap_w > 0, "
                f"and has min_w={self.min_w}, max_w={self.max_w}, cap_w={self.cap_w}"
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """One training step, as all of a job's GPUs saw it.

    `step` counts from the start of the training loop. `marks_s` is `[gpu, mark]`: when each GPU
    arrived at each mark, counted from the end of the previous step's last collective, and NaN
    where missing. The other arrays are `[gpu]`. `cap_w` holds the caps in force during the step,
    which can lag what was asked for. `throttle` holds each GPU's throttle reasons, or None if
    they are not known.
    """

    step: int
    step_s: float
    marks_s: ArrayLike
    cap_w: ArrayLike
    power_w: ArrayLike | None = None
    clock_mhz: ArrayLike | None = None
    temp_c: ArrayLike | None = None
    throttle: Sequence[Collection[Throttle] | None] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Decision:
    """The caps wanted from `step` on, in the order of the controller's GPUs, and why."""

    step: int
    caps_w: Floats
    reason: str


class Move(NamedTuple):
    """A policy's new caps, and why."""

    caps_w: Floats
    reason: str
