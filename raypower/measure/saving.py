"""What a job has saved against its baseline, as a value that adds up over the parts of a run."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Interval(NamedTuple):
    """An estimate, and the ends of its 95% interval."""

    value: float = 0.0
    low: float = 0.0
    high: float = 0.0

    @property
    def includes_zero(self) -> bool:
        return self.low <= 0 <= self.high

    def times(self, factor: float) -> "Interval":
        """`factor` must not be negative."""
        return Interval(self.value * factor, self.low * factor, self.high * factor)

    def negated(self) -> "Interval":
        return Interval(-self.value, -self.high, -self.low)

    def plus(self, other: "Interval") -> "Interval":
        """The ends add up, as the parts of one job may well err in the same direction."""
        return Interval(self.value + other.value, self.low + other.low, self.high + other.high)

    def as_change(self) -> dict[str, float]:
        return {"change": self.value, "low": self.low, "high": self.high}


class Saving(NamedTuple):
    """It covers every step that `gpu-red` steered, those at the baseline's caps included.

    `used_j` is the energy of those steps, and `speed` and `power` are changes, as shares.
    `blocks` counts the baseline blocks that were compared with tuned steps.
    """

    saved_j: Interval = Interval()
    speed: Interval = Interval()
    power: Interval = Interval()
    used_j: float = 0.0
    blocks: int = 0

    @property
    def energy(self) -> Interval:
        """The change in energy for the same steps, as a share of the baseline's."""
        baseline_j = self.used_j + self.saved_j.value
        if baseline_j <= 0:
            return Interval()
        return self.saved_j.times(1 / baseline_j).negated()

    def plus(self, other: "Saving") -> "Saving":
        used_j = self.used_j + other.used_j
        share = other.used_j / used_j if used_j else 0.0
        return Saving(
            saved_j=self.saved_j.plus(other.saved_j),
            speed=self.speed.times(1 - share).plus(other.speed.times(share)),
            power=self.power.times(1 - share).plus(other.power.times(share)),
            used_j=used_j,
            blocks=self.blocks + other.blocks,
        )

    def fields(self) -> dict[str, Any] | None:
        """As docs/state.md describes them. With no block there is no evidence, so there is None."""
        if not self.blocks:
            return None
        return {
            "saved_j": self.saved_j.value,
            "low_j": self.saved_j.low,
            "high_j": self.saved_j.high,
            "inconclusive": self.saved_j.includes_zero,
            "used_j": self.used_j,
            "blocks": self.blocks,
            "speed": self.speed.as_change(),
            "power": self.power.as_change(),
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Saving":
        def interval(change: Mapping[str, float]) -> Interval:
            return Interval(change["change"], change["low"], change["high"])

        return cls(
            saved_j=Interval(fields["saved_j"], fields["low_j"], fields["high_j"]),
            speed=interval(fields["speed"]),
            power=interval(fields["power"]),
            used_j=fields["used_j"],
            blocks=fields["blocks"],
        )
