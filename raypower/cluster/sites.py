"""A node, as the coordinator last heard it."""

import math
from dataclasses import dataclass, field

from raypower.cluster.messages import Heartbeat
from raypower.control.ledger import CLUSTER, Standing
from raypower.keeper.messages import DeviceReport, loan_id

# A node that should beat and has not for this long cannot be counted on to move a cap.
SILENCE_S = 8.0

UNKNOWN_DEVICE = DeviceReport()


@dataclass
class Site:
    key: str
    host: str = ""
    number: int = -1
    heard_s: float = -math.inf
    devices: dict[str, DeviceReport] = field(default_factory=dict)
    regime: str | None = None
    # As its keeper names it.
    group: str | None = None
    warnings: list[str] = field(default_factory=list)
    # Why a device was last refused to an owner.
    refused: dict[tuple[str, str], str] = field(default_factory=dict)
    refused_s: float = 0.0
    cpu_use: float | None = None
    # Whether its last report came after it was asked to list all its GPUs.
    is_listed: bool = False
    was_asked: bool = False

    def hear(self, heartbeat: Heartbeat, now_s: float) -> None:
        self.host, self.number, self.cpu_use = heartbeat.host, heartbeat.number, heartbeat.cpu_use
        if heartbeat.keeper_error:
            self.warnings = [heartbeat.keeper_error]
        elif report := heartbeat.report:
            self.heard_s, self.regime, self.group = now_s, report.regime, report.group
            self.warnings, self.is_listed = report.warnings, self.was_asked
            returned = loan_id(self.key) in self.devices and loan_id(self.key) not in report.devices
            self.devices = report.devices
            if returned:
                self.devices[loan_id(self.key)] = DeviceReport(cap_w=0.0, range_w=(0.0, 0.0))
            if report.refused:
                self.refused_s = now_s
                self.refused = dict(list(self.refused.items())[-256:]) | dict(report.refused)

    def device(self, name: str | None) -> DeviceReport:
        return self.devices.get(name or "", UNKNOWN_DEVICE)

    @property
    def has_lowered_caps(self) -> bool:
        holds = (device.hold for device in self.devices.values() if device.hold)
        return any(hold.high_w < hold.found_w and not hold.lost for hold in holds)

    def holds_for_cluster(self, name: str) -> bool:
        hold = self.device(name).hold
        return hold is not None and hold.owner == CLUSTER

    def gpu_ids(self) -> list[str]:
        return [n for n, d in self.devices.items() if d.range_w and n != loan_id(self.key)]

    def standings(self, regime: str | None) -> dict[str, Standing]:
        standings = {}
        for name, device in self.devices.items():
            if device.range_w is None:
                continue
            most_w, hold = max(device.range_w[1], device.cap_w or -math.inf), device.hold
            if hold is None:
                standings[name] = Standing(most_w if device.cap_w is None else device.cap_w, most_w)
            elif hold.lost or (regime and regime == self.regime):
                standings[name] = Standing(hold.high_w, most_w)
            else:
                standings[name] = Standing(hold.high_w, most_w, hold.found_w)
        return standings
