"""What an agent and a keeper say to each other: one line of JSON each way, per connection."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from raypower.control.ledger import Grant, GrantId, Seat
from raypower.devices.interface import Telemetry
from raypower.keeper.process import Process

MAX_MESSAGE_BYTES = 1 << 20


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Claim(Message):
    """Opts a device in for as long as `worker` lives, with its job's limits. Writes no cap."""

    seat: Seat
    worker: Process
    min_cap_w: float | None = None
    max_cap_w: float | None = None


class Request(Message):
    """Carried out in the order of its fields. Repeating one does no harm."""

    version: Literal[1] = 1
    release: list[Seat] = []
    claim: list[Claim] = []
    grant: Grant | None = None
    read: list[str] = []


class Hold(Message):
    """A claimed device. `high_w` is the highest of its read-back, target and write in flight."""

    owner: str
    found_w: float
    floor_w: float
    ceiling_w: float
    high_w: float


class DeviceReport(Message):
    cap_w: float | None = None
    telemetry: Telemetry = Telemetry()
    hold: Hold | None = None
    error: str | None = None


class Report(Message):
    """Has every device that was asked about or is held, and why any claim was refused."""

    acknowledged: GrantId | None = None
    devices: dict[str, DeviceReport] = {}
    refused: list[tuple[Seat, str]] = []
