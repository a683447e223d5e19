"""A node's devices and processes, in memory, around the real keeper."""

from dataclasses import dataclass, field

from raypower.devices.interface import DeviceError, Telemetry
from raypower.keeper.core import Keeper


@dataclass
class FakeGpu:
    name: str
    on_write: object
    watts: float = 650.0
    broken: bool = False

    def range_w(self):
        return 200.0, 700.0

    def cap_w(self):
        return self.watts

    def set_cap_w(self, cap_w):
        if self.broken:
            raise DeviceError(f"{self.name} refuses writes")
        self.watts = cap_w
        self.on_write(self)

    def telemetry(self):
        return Telemetry(power_w=self.watts - 10)


@dataclass
class FakeHost:
    """Every GPU is found at 650 W. `writes` logs (name, watts); `exited` holds pids."""

    journal_path: object
    names: tuple = ("a", "b")
    after_write: object = None
    writes: list = field(default_factory=list)
    exited: set = field(default_factory=set)

    def __post_init__(self):
        self.gpus = {name: FakeGpu(name, self._on_write) for name in self.names}
        self.restart_keeper()

    def restart_keeper(self):
        self.keeper = Keeper(
            self.journal_path, self.gpus.__getitem__, lambda worker: worker.pid not in self.exited
        )

    def caps_w(self):
        return [gpu.watts for gpu in self.gpus.values()]

    def _on_write(self, gpu):
        self.writes.append((gpu.name, gpu.watts))
        if self.after_write:
            self.after_write()
