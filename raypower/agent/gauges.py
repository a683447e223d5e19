"""The gauges of a node's GPUs."""

from raypower.devices.interface import is_simulated
from raypower.gauges import Gauges
from raypower.protocol.keeper import Report


class DeviceGauges:
    def __init__(self) -> None:
        meanings = {
            "cap_watts": "The cap as read back",
            "power_watts": "The draw",
            "clock_mhz": "The clock",
            "temp_celsius": "The temperature",
            "error": "1 while its cap cannot be read or written, or is another writer's",
        }
        self._gpus = Gauges("gpu", ("gpu", "simulated"), meanings)

    def show(self, report: Report) -> None:
        for name, device in report.devices.items():
            if (device.cap_w or 0) > 0 or device.error:
                tags = (name, str(is_simulated(name)).lower())
                now = device.telemetry
                values = (device.cap_w, now.power_w, now.clock_mhz, now.temp_c)
                self._gpus.set(tags, *values, float(bool(device.error)))
