"""Querying the energy history, in the client's time zone and at the client's rates."""

import re
import time
from datetime import date, timedelta
from typing import TYPE_CHECKING

from raypower import quantities, times
from raypower.config import ConfigError
from raypower.protocol.commands import Energy
from raypower.protocol.ids import LevelName
from raypower.report.fields import Fields
from raypower.report.history.budgets import ALL_LEVELS
from raypower.report.history.queries import BY

if TYPE_CHECKING:
    from raypower.client.api import Line

Time = str | float | date | timedelta | None

# The lists that every result has, and that `show` may name.
LISTS = ("windows", "changes")

_DAY_S = 86400
# No history is older than 2020, unless a clock was wrong.
_EARLIEST_S = 1_577_836_800
_AGO = re.compile(r"-?\s*(?P<span>[\d.][\d.\sa-z]*?[a-z])(?:\s+ago)?")


def energy(
    since: Time = None,
    until: Time = None,
    *,
    by: str = "job",
    show: str | None = None,
    price: float | None = None,
    currency: str = "",
    co2: float | None = None,
) -> Fields:
    """The energy used, by `job`, `team`, `group` or `day`, as `raypower energy --json` gives it.

    A time is text, a `datetime` or Unix seconds. `"7d"` or a `timedelta` is so long ago.
    `show` may be `"levels"` or one level, to get its limit, caps and draw over time too.
    `price` is that of a kWh, and `co2` its grams. Bad input raises `ConfigError`.
    """
    from raypower.client.api import connect

    query = make_query(since, until, by, show)
    rates = read_rates(price, currency, co2)
    return ask(connect(), query, rates)


def make_query(since: Time, until: Time, by: str, show: str | None) -> Energy:
    """Raises `ConfigError`."""
    now_s = time.time()
    since_s = _time_s("since", since, now_s)
    until_s = _time_s("until", until, now_s)
    if since_s is not None and since_s >= (now_s if until_s is None else until_s):
        end = "now" if until_s is None else f"until, {times.show(until_s)}"
        raise ConfigError(f"since, {times.show(since_s)}, is not before {end}")
    if by not in BY:
        raise ConfigError(f"by={by!r} should be one of {', '.join(BY)}")
    zone = utc_offsets(_EARLIEST_S, int(now_s) + _DAY_S) if by == "day" else []
    return Energy(since_s, until_s, by, zone, _level(show))


def read_rates(price: object, currency: str, co2: object) -> Fields:
    """Raises `ConfigError`."""
    if currency and price is None:
        raise ConfigError("a currency needs a price: what a kWh costs")
    return {
        "price": _rate("price", price),
        "currency": str(currency or ""),
        "co2_g_per_kwh": _rate("co2", co2),
    }


def ask(line: "Line", query: Energy, rates: Fields) -> Fields:
    from raypower.client.api import command

    result = command(line, query) | rates
    price = rates["price"]
    co2 = rates["co2_g_per_kwh"]
    for row in (result, *result["rows"], *result["simulated_rows"]):
        row["cost"] = None if price is None else row["energy_kwh"] * price
        row["co2_kg"] = None if co2 is None else row["energy_kwh"] * co2 / 1000
    return result


def utc_offsets(since_s: int, until_s: int) -> list[tuple[float, int]]:
    """The local zone, as the times at which its offset changes.

    A zone's name would not do: this host may not know it, and the head may have no zone tables.
    """
    changes: list[tuple[float, int]] = [(since_s, _offset_s(since_s))]
    for day_s in range(since_s, until_s, _DAY_S):
        before_s = day_s
        after_s = day_s + _DAY_S
        if _offset_s(after_s) == changes[-1][1]:
            continue
        while after_s - before_s > 1:
            middle_s = (before_s + after_s) // 2
            if _offset_s(middle_s) == changes[-1][1]:
                before_s = middle_s
            else:
                after_s = middle_s
        changes.append((after_s, _offset_s(after_s)))
    return changes


def _offset_s(time_s: int) -> int:
    return time.localtime(time_s).tm_gmtoff


def _time_s(name: str, value: Time, now_s: float) -> float | None:
    if value is None:
        return None
    try:
        ago_s = _ago_s(value)
        return times.parse(value if ago_s is None else now_s - ago_s, now_s)
    except ValueError as error:
        hint = "; or give a time ago, such as 7d or 12h" if isinstance(value, str) else ""
        raise ConfigError(f"{name} {value!r} {error}{hint}") from None


def _ago_s(value: Time) -> float | None:
    """None unless the value is a span of time with its unit."""
    if isinstance(value, timedelta):
        return abs(value.total_seconds())
    found = _AGO.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    try:
        return quantities.seconds(found["span"]) if found else None
    except ValueError:
        return None


def _level(show: str | None) -> str | None:
    if show is None or show in LISTS:
        return None
    level = LevelName.parse(str(show))
    is_named = level.kind in ("group", "node") and bool(level.name)
    if not (is_named or show in (ALL_LEVELS, "cluster")):
        raise ConfigError(
            f"show {show!r} should be windows, changes, levels, cluster, group:NAME or node:NAME"
        )
    return show


def _rate(name: str, value: object) -> float | None:
    if value is None:
        return None
    try:
        rate = quantities.number(value)
    except ValueError as error:
        raise ConfigError(f"{name} {value!r} {error}") from None
    if rate < 0:
        raise ConfigError(f"{name} {value!r} should not be negative")
    return rate
