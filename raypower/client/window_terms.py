"""A budget's terms as a user gives them. Times are read here, in the user's own zone."""

from datetime import timedelta
from typing import NamedTuple

from raypower import quantities, times
from raypower.config import ConfigError
from raypower.protocol.commands import SetBudget, SetWindow
from raypower.report.fields import Fields


class Timing(NamedTuple):
    """Each is as the user wrote it, or None."""

    start: object = None
    until: object = None
    duration: object = None
    ramp: object = None

    @property
    def is_given(self) -> bool:
        return any(value is not None for value in self)


def as_command(
    level: str, watts: object, wall: bool, timing: Timing, force: bool, dry_run: bool, now_s: float
) -> SetBudget | SetWindow:
    """Raises `ConfigError` for a time that cannot be read."""
    if not timing.is_given:
        return SetBudget(level, watts, wall, bool(force), bool(dry_run))
    ramp_s = _span_s("ramp", timing.ramp) or 0.0
    from_s = _time_s("start", timing.start, now_s)
    until_s = _end_s(timing, now_s)
    return SetWindow(
        level,
        watts,
        wall=bool(wall),
        # `now` is left to the coordinator, whose clock may differ from this one.
        from_s=None if from_s == now_s and not ramp_s else from_s,
        until_s=until_s,
        for_s=_span_s("duration", timing.duration),
        ramp_s=ramp_s,
        force=bool(force),
        dry_run=bool(dry_run),
    )


def warnings_of(result: Fields) -> list[str]:
    """For a window or a dry run whose limit is out of reach, or in doubt."""
    if not result["why"]:
        return []
    shortfall_w = result["shortfall_w"]
    missed = f"would be missed by {shortfall_w:.0f} W" if shortfall_w else "may be missed"
    return [f"as things stand, the limit {missed}: {'; '.join(result['why'])}"]


def _end_s(timing: Timing, now_s: float) -> float | None:
    try:
        return None if timing.until is None else times.parse_end(timing.until, timing.start, now_s)
    except ValueError as error:
        raise ConfigError(f"the window's end {timing.until!r} {error}") from None


def _time_s(what: str, value: object, now_s: float) -> float | None:
    try:
        return None if value is None else times.parse(value, now_s)
    except ValueError as error:
        raise ConfigError(f"the window's {what} {value!r} {error}") from None


def _span_s(what: str, value: object) -> float | None:
    if value is None:
        return None
    try:
        span_s = (
            value.total_seconds() if isinstance(value, timedelta) else quantities.seconds(value)
        )
    except ValueError as error:
        raise ConfigError(f"the window's {what} {value!r} {error}") from None
    if span_s < 0:
        raise ConfigError(f"the window's {what} {value!r} should not be negative")
    return span_s
