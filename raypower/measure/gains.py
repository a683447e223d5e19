"""Rough estimates of what each mode could gain, from how far the GPUs are ahead of the last."""

from typing import Any, NamedTuple

# The range of d ln(speed) / d ln(cap) in the public sweeps.
_ELASTICITIES = (0.2, 0.8)
# The elasticity grows by this many times the share by which a GPU is slowed.
_BEND = 1.5
# A GPU that waits in a collective draws this share of its cap.
_WAITING_SHARE = 0.25


class Gains(NamedTuple):
    """`slack` is the share by which the mean GPU could be slowed without slowing the job.

    `speed` is the share that moving watts between the GPUs could add under a budget.
    """

    slack: float
    max_slowdown: float
    speed: float

    def fields(self) -> dict[str, Any] | None:
        """As docs/state.md describes them. None if there is nothing to gain."""
        if not any(self):
            return None
        return {
            "gpu-red": self._power_changes(self.slack),
            "common_cap": self._power_changes(0.0),
            "gpu-realloc": self.speed,
            "cpu-slosh": self.speed,
        }

    def sentences(self) -> list[str]:
        if not any(self):
            return []
        hastening = f"Under a budget, gpu-realloc or cpu-slosh may gain {self.speed:.1%} of speed."
        if not (self.slack or self.max_slowdown):
            return [hastening]
        changes = self._power_changes(self.slack)
        saving = f"gpu-red may save {_saved(changes)} of power"
        if self.max_slowdown:
            energy = [(1 + change) * (1 + self.max_slowdown) - 1 for change in changes]
            common = _saved(self._power_changes(0.0))
            share = f"{common} of power comes" if self.slack else "All of that comes"
            saving = (
                f"At a max_slowdown of {100 * self.max_slowdown:g}%, {saving}, "
                f"which is {_saved(energy)} of energy. {share} from one lower cap for all"
            )
        if not self.speed:
            return [f"{saving}.", "gpu-realloc and cpu-slosh have no speed to gain by balancing."]
        return [f"{saving}.", hastening]

    def _power_changes(self, slack: float) -> list[float]:
        """For the lowest elasticity and the highest: the larger saving comes first."""
        slowed = (1 + slack) * (1 + self.max_slowdown)
        # A leader draws less at a lower cap, and loses the wait in which it drew least.
        before = (1 + slack * _WAITING_SHARE) / (1 + slack)
        bent = (min(elasticity + _BEND * (slowed - 1), 0.9) for elasticity in _ELASTICITIES)
        return [slowed ** (-1 / elasticity) / before - 1 for elasticity in bent]


def _saved(changes: list[float]) -> str:
    most, least = (max(0.0, -change) for change in changes)
    return f"{least:.1%} to {most:.1%}"
