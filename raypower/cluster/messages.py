"""What travels over Ray: steps go from worker to agent to coordinator, and grants come back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from raypower.config import Config
from raypower.control.ledger import Grant, GrantId, Seat
from raypower.keeper.messages import DeviceReport
from raypower.keeper.process import Process

Outcome = Literal["finished", "failed", "stopped"]


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """One `fit()`. It rides with every report, so a restarted actor needs no memory."""

    id: str
    name: str
    config: Config
    started_s: float


@dataclass(frozen=True, kw_only=True)
class Worker:
    """One rank of one attempt. Ray Train begins a new attempt after a failure or a resize."""

    job: JobSpec
    attempt: str
    rank: int
    world_size: int
    process: Process
    device: str | None

    @property
    def seat(self) -> Seat | None:
        return Seat(self.attempt, self.device) if self.device else None


class Step(NamedTuple):
    """One rank's step. `start_s` is on its node's monotonic clock; the agent adds `cap_w`."""

    number: int
    start_s: float
    step_s: float
    marks_s: tuple[float, ...]
    cap_w: float | None = None


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A worker's news for its agent. A `problem` is a reason to control nothing."""

    worker: Worker
    steps: list[Step] = field(default_factory=list)
    problem: str | None = None
    ended: bool = False


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """How an attempt's start went: its caps are under control, or else it only observes."""

    controlled: bool
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """An agent's answer to a batch. `done`: the worker's end is reported, and its cap restored."""

    verdict: Verdict | None = None
    done: bool = False


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    node: str
    host: str
    number: int
    acknowledged: GrantId | None
    devices: dict[str, DeviceReport]
    batches: list[Batch]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The answer to a heartbeat. `verdicts` has those of the node's attempts that have one."""

    grant: Grant
    verdicts: dict[str, Verdict]
