"""A process, named so that a reused pid is not taken for it."""

from dataclasses import dataclass

import psutil

# The boot time that psutil reports is in whole seconds, and moves when the clock is set.
_SLACK_S = 2.0


@dataclass(frozen=True)
class Process:
    pid: int
    started_after_boot_s: float

    @classmethod
    def of(cls, pid: int) -> "Process":
        boot_s = psutil.boot_time()
        return cls(pid, psutil.Process(pid).create_time() - boot_s)

    def is_alive(self) -> bool:
        try:
            gap_s = Process.of(self.pid).started_after_boot_s - self.started_after_boot_s
            return abs(gap_s) < _SLACK_S and psutil.Process(self.pid).status() != "zombie"
        except psutil.NoSuchProcess:
            return False
