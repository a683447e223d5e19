"""Decides when one node's CPUs lend watts to its GPUs."""

BUSY = 0.2
_FIRST_WAIT_S = 10.0
_LONGEST_WAIT_S = 1800.0
# A loader that holds its rank back in this many of the latest steps needs the CPUs.
_HELD_STEPS = 4
_WATCHED_STEPS = 8


class Lender:
    """Takes the watts back at once, and after each time waits longer before it lends again."""

    def __init__(self) -> None:
        self.is_lending = False
        self.why_not = ""
        self._held: list[bool] = []
        self._calm_from_s: float | None = None
        self._wait_s = 0.0

    def see_step(self, held: bool) -> None:
        self._held = [*self._held[1 - _WATCHED_STEPS :], held]

    def update(self, cpu_use: float | None, now_s: float) -> None:
        self.why_not = ""
        if cpu_use is None or cpu_use >= BUSY:
            self.why_not = f"the CPUs are {BUSY:.0%} busy or more"
        elif sum(self._held) >= _HELD_STEPS:
            self.why_not = "a rank is held back by its host"
        if self.why_not:
            if self.is_lending:
                self._wait_s = min(max(2 * self._wait_s, _FIRST_WAIT_S), _LONGEST_WAIT_S)
            self.is_lending = False
            self._calm_from_s = None
            return
        if self._calm_from_s is None:
            self._calm_from_s = now_s
        self.is_lending = now_s - self._calm_from_s >= self._wait_s
