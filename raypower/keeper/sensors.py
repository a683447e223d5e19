"""Reads the sensors apart from the keeper's own work, so that they never delay a restore."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from raypower.devices.interface import Device, Host, Telemetry, if_readable

log = logging.getLogger(__name__)

PERIOD_S = 2.0
_FORGET_S = 30.0


@dataclass
class Sensed:
    """A device's latest readings. `touches` counts the keeper's own reads of its cap."""

    device: Device
    range_w: tuple[float, float] | None
    cap_w: float | None
    asked_s: float
    telemetry: Telemetry = field(default_factory=Telemetry)
    sensed_s: float = 0.0
    touches: int = 0


class Sensors:
    def __init__(self, host: Host, clock: Callable[[], float] = time.monotonic) -> None:
        self._host, self._clock = host, clock
        self._sensed: dict[str, Sensed] = {}
        self._lock = threading.Lock()
        self.cpu_draw_w: float | None = None
        self.meters_cpus = False

    @property
    def is_idle(self) -> bool:
        return not self._sensed

    def of(self, name: str) -> Sensed:
        """Only the first call for a device waits for it. Raises `DeviceError` if there is none."""
        sensed = self._sensed.get(name)
        if sensed is None:
            device = self._host.open(name)
            sensed = Sensed(device, if_readable(device.range_w), if_readable(device.cap_w), 0.0)
        sensed.asked_s = self._clock()
        with self._lock:
            self._sensed[name] = sensed
        return sensed

    def note_cap(self, name: str, cap_w: float) -> None:
        with self._lock:
            if sensed := self._sensed.get(name):
                sensed.cap_w, sensed.touches = cap_w, sensed.touches + 1

    def sweep(self) -> None:
        for name, sensed in list(self._sensed.items()):
            touches, before, before_s = sensed.touches, sensed.telemetry, sensed.sensed_s
            cap_w = if_readable(sensed.device.cap_w)
            now = if_readable(sensed.device.telemetry) or Telemetry()
            sensed.sensed_s = self._clock()
            # A counter misses nothing between two readings, as a power sensor does.
            if now.energy_j and before.energy_j and sensed.sensed_s > before_s:
                mean_w = (now.energy_j - before.energy_j) / (sensed.sensed_s - before_s)
                if sensed.range_w and 0 < mean_w < 1.5 * sensed.range_w[1]:
                    now = replace(now, power_w=round(mean_w, 1))
            with self._lock:
                sensed.telemetry = now
                # A write in between may have outdated this reading.
                if touches == sensed.touches:
                    sensed.cap_w = cap_w
                if sensed.sensed_s - sensed.asked_s > _FORGET_S:
                    del self._sensed[name]
        if self.meters_cpus:
            self.cpu_draw_w = self._host.cpus.draw_w()

    def start(self) -> None:
        threading.Thread(target=self._run, name="sensors", daemon=True).start()

    def _run(self) -> None:
        while True:
            began_s = time.monotonic()
            try:
                self.sweep()
            except Exception:
                log.exception("the sensors could not be read")
            time.sleep(max(PERIOD_S / 4, began_s + PERIOD_S - time.monotonic()))
