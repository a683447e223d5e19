"""What the coordinator tells the history. Every time is in Unix seconds.

Levels are named as users write them: `cluster`, `group:NAME`, `node:ID` or `job:ID`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

# The users of a GPU that no raypower job has. No job's id has brackets.
IDLE = "(idle)"
UNMANAGED = "(unmanaged)"


class JobEntry(NamedTuple):
    """It replaces the job's earlier entry. `gpus` is 0 until its workers are known."""

    id: str
    name: str
    team: str | None
    mode: str
    is_simulated: bool
    gpus: int
    started_s: float
    ended_s: float | None
    outcome: str | None


class SavingEntry(NamedTuple):
    """What a job has saved under the coordinator of one `epoch`, with its 95% interval.

    It replaces that epoch's earlier entry. The job's saving is the sum over its epochs.
    """

    job_id: str
    epoch: int
    saved_j: float
    low_j: float
    high_j: float


class Use(NamedTuple):
    """The energy of one user's GPUs in one group, spread evenly from `start_s` to `end_s`.

    `user` is a job's id, `IDLE` or `UNMANAGED`. Uses add up, also where their times overlap.
    `estimated_j` is the part of `energy_j` that fills gaps in the readings.
    `unread_gpu_s` is the part of `gpu_s` for which there is no energy, not even an estimate.
    """

    user: str
    group: str | None
    is_simulated: bool
    start_s: float
    end_s: float
    gpu_s: float
    energy_j: float
    estimated_j: float = 0.0
    unread_gpu_s: float = 0.0


class LevelSample(NamedTuple):
    """One of an administrator's levels, as it stood from `start_s` to `end_s`."""

    level: str
    host: str | None
    is_simulated: bool
    start_s: float
    end_s: float
    limit_w: float | None
    caps_w: float | None
    power_w: float | None


class BudgetChange(NamedTuple):
    """`change` is in words, as in `32000 W -> 30000 W`."""

    time_s: float
    level: str
    change: str
    cause: str


class WindowEntry(NamedTuple):
    """How a budget window was kept, as seen by the coordinator of one `epoch`.

    It replaces that epoch's earlier entry, and the latest epoch has the window's terms.
    The seconds add up over the epochs. They cover only `from_s` to `until_s`, without the ramps.
    Whatever of that time is not in `watched_s` had no coordinator to see it.
    """

    id: str
    epoch: int
    level: str
    is_simulated: bool
    limit_w: float
    from_s: float
    # None if it has no end. For a cancelled window, this is when it was cancelled.
    until_s: float | None
    ramp_s: float
    is_cancelled: bool
    # When the caps were first known to fit the limit, at or after `from_s`.
    complied_s: float | None
    watched_s: float
    # The time for which the caps were not known to fit, the time to comply included.
    pending_s: float
    # The time for which the measured draw was above the limit.
    over_s: float
    # The time for which the draw was not known, as a reading was missing or old.
    unmeasured_s: float
    # The energy and the highest draw in the time for which the draw was known.
    energy_j: float
    peak_w: float | None
    # For a limit that was given at the wall. `limit_w` is then the least that it left the GPUs.
    wall_limit_w: float | None = None


@dataclass
class Batch:
    """It is written whole or not at all.

    `meters` is where each GPU's counter stood after these uses. The history only keeps the latest,
    for the next coordinator to go on from. So no joule is counted twice.
    """

    jobs: list[JobEntry] = field(default_factory=list)
    savings: list[SavingEntry] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    levels: list[LevelSample] = field(default_factory=list)
    changes: list[BudgetChange] = field(default_factory=list)
    windows: list[WindowEntry] = field(default_factory=list)
    meters: bytes | None = None
