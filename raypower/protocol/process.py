"""A process, named so that a reused pid is not taken for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    """`started` is in the kernel's ticks since boot, which setting the clock does not move."""

    pid: int
    started: int
