"""Amounts and changes in words, for a verdict, a page and `status`."""

import math

from raypower.measure.saving import Interval, Saving
from raypower.report.fields import Fields

J_PER_KWH = 3.6e6
# An amount is shown with at least this many significant digits.
_LEAST_DIGITS = 2


def describe_energy(energy_kwh: float) -> str:
    if abs(energy_kwh) >= 1:
        return f"{energy_kwh:,.2f} kWh"
    energy_wh = energy_kwh * 1e3
    return f"{energy_wh:.1f} Wh" if abs(energy_wh) >= 1 else f"{_to_digits(energy_wh, 1)} Wh"


def describe_money(amount: float, currency: str = "") -> str:
    return f"{_to_digits(amount, 2)} {currency}".rstrip()


def describe_changes(changes: Fields) -> str:
    names = {"speed": "speed", "power": "power", "energy": "energy per step"}
    return ", ".join(
        f"{name} {_change(changes[key])}" for key, name in names.items() if changes[key]
    )


def describe_saving(fields: Fields) -> str:
    """A phrase in lower case, for a job's `saving`."""
    saving = Saving.from_fields(fields)
    saved_j = saving.saved_j
    if saved_j.includes_zero:
        return (
            f"inconclusive, as the 95% interval runs from {_energy(-saved_j.low)} lost "
            f"to {_energy(saved_j.high)} saved"
        )
    share = f"{abs(saving.energy.value):.1%} of the baseline's energy"
    if saved_j.value > 0:
        return f"saved {_with_interval(saved_j)}, which is {share}"
    return f"lost {_with_interval(saved_j.negated())}, which is {share}"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _with_interval(energy_j: Interval) -> str:
    ends = f"{_energy(energy_j.low)} to {_energy(energy_j.high)}"
    return f"{_energy(energy_j.value)} (95% interval {ends})"


def _energy(energy_j: float) -> str:
    return describe_energy(energy_j / J_PER_KWH)


def _to_digits(amount: float, least_decimals: int) -> str:
    """A small amount gets more decimals, so that it does not read as zero."""
    if amount == 0 or not math.isfinite(amount):
        return f"{abs(amount):.{least_decimals}f}"
    decimals = _LEAST_DIGITS - 1 - math.floor(math.log10(abs(amount)))
    return f"{amount:,.{max(least_decimals, decimals)}f}"


def _change(change: Fields) -> str:
    interval = f" ({change['low']:+.2%} to {change['high']:+.2%})" if "low" in change else ""
    return f"{change['change']:+.{2 if interval else 1}%}{interval}"
