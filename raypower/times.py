"""Reads times as people type them, and writes them with their zones.

Each error completes a sentence that begins with the value. A time without a zone is local, so
times are read and written on the client, never on the coordinator.
"""

import math
import numbers
import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo

_EXAMPLES = "such as 14:00, tomorrow 14:00, 2027-03-04 or 2027-03-04T14:00+01:00"
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DAY = r"\d{4}-\d\d-\d\d|\d{8}|yesterday|today|tomorrow"
_CLOCK = (
    r"(?P<hour>\d\d?)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r"\s*(?P<half>am|pm)?"
)
_OFFSET = r"(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?"
_ZONE = rf"(?P<zone>z|utc|gmt|(?:utc)?{_OFFSET})"
_TIME = re.compile(rf"(?:(?P<day>{_DAY})(?:t|\s+|$))?(?:{_CLOCK})?\s*{_ZONE}?")
# The end of what `show` writes. The offset says all that the zone's name does.
_SHOWN_ZONE = re.compile(r"\s\S+ \((utc[-+]\d\d:\d\d)\)$")
# Unix time in seconds has had 9 or 10 digits since 1973.
_UNIX_TIME = re.compile(r"\d{9,10}(?:\.\d+)?")
# Every platform can write the times up to the year 3000.
_LATEST_S = 32_503_680_000.0


def parse(value: object, now_s: float) -> float:
    """Unix seconds, from ISO 8601, `14:00`, `now`, `yesterday` or `tomorrow 14:00`.

    A day alone means its start. It also takes a `datetime`, a `date` and Unix seconds.
    """
    try:
        time_s = _read(value, now_s)
    except (OverflowError, OSError):
        time_s = math.nan
    if not 0 <= time_s < _LATEST_S:
        raise ValueError("should be a time between the years 1970 and 3000")
    return time_s


def parse_end(value: object, start: object, now_s: float) -> float:
    """As `parse`, but a time of day alone is the next one after `start`, in that start's zone.

    With no start it is today's, even if that is past, and midnight is tonight's.
    """
    found = _TIME.fullmatch(_tidied(value)) if isinstance(value, str) else None
    if not (found and _is_time_of_day(found)):
        return parse(value, now_s)
    zone = _zone(found) or _zone_of(start)
    begins = datetime.fromtimestamp(now_s if start is None else parse(start, now_s), zone)
    since_midnight = _since_midnight(found)
    end = datetime.combine(begins.date(), time(), zone) + since_midnight
    if end <= begins and (start is not None or not since_midnight):
        end += timedelta(days=1)
    return parse(end, now_s)


def show(time_s: float) -> str:
    """As in `2027-03-04 14:00:00 CET (UTC+01:00)`, which `parse` reads back."""
    local = datetime.fromtimestamp(time_s, timezone.utc).astimezone()
    return f"{local:%Y-%m-%d %H:%M:%S} {local.tzname()} (UTC{_offset(local)})"


def show_span(span_s: float) -> str:
    """As in `90 s`, `15 min` or `2 h 30 min`, which `quantities.seconds` reads back."""
    if span_s < 120 and span_s != 60:
        return f"{round(span_s, 1):g} s"
    left_s = round(span_s)
    parts = []
    for unit, unit_s in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        count, left_s = divmod(left_s, unit_s)
        if count:
            parts.append(f"{count} {unit}")
    return " ".join(parts)


def _read(value: object, now_s: float) -> float:
    if isinstance(value, datetime):
        return _unix_s(value)
    if isinstance(value, date):
        return _start_of_day_s(value, None)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    if not isinstance(value, str):
        raise ValueError(f"should be a time, {_EXAMPLES}")
    text = _tidied(value)
    if text == "now":
        return now_s
    if _UNIX_TIME.fullmatch(text):
        return float(text)
    found = _TIME.fullmatch(text)
    if not found or not (found["day"] or _is_time_of_day(found)):
        raise ValueError(_why_unreadable(text))
    zone = _zone(found)
    day = _day(found["day"] or "today", zone, now_s)
    if found["hour"] is None:
        return _start_of_day_s(day, zone)
    return _unix_s(datetime.combine(day, time(), zone) + _since_midnight(found))


def _tidied(text: str) -> str:
    return _SHOWN_ZONE.sub(r" \1", text.strip().lower())


def _is_time_of_day(found: re.Match[str]) -> bool:
    """With no day. A number alone could be an hour, a year or a count of seconds."""
    if found["day"] or not found["hour"]:
        return False
    return ":" in found.string or bool(found["half"])


def _zone_of(value: object) -> tzinfo | None:
    """The zone that a time was given in, or None for the local one."""
    if isinstance(value, datetime):
        return value.tzinfo
    found = _TIME.fullmatch(_tidied(value)) if isinstance(value, str) else None
    return _zone(found) if found else None


def _could_be_range(found: re.Match[str]) -> bool:
    """`09:00-11:00` could. ISO 8601's `T`, seconds, or `UTC` show that an offset is meant."""
    is_iso = found["second"] or re.search(r"\dt\d", found.string)
    return found["zone"].startswith("-") and not is_iso


def _why_unreadable(text: str) -> str:
    if re.match(r"\d\d?[/.-]\d\d?([/.-]\d\d|/|$|\s)", text):
        return "could have the day or the month first; write the year first, as in 2027-03-04"
    if re.search(r":\d\d\s*[a-z]{3,}", text):
        return "names a zone in a way that is not read; give its UTC offset, as in 14:00+01:00"
    return f"should be a time, {_EXAMPLES}"


def _zone(found: re.Match[str]) -> tzinfo | None:
    if not found["sign"]:
        return timezone.utc if found["zone"] else None
    if _could_be_range(found):
        raise ValueError(
            "should be one time, and reads as a range; give the start and the end separately, "
            "or write a UTC offset as in 09:00 UTC-08:00"
        )
    offset = timedelta(hours=int(found["hours"]), minutes=int(found["minutes"] or 0))
    # No zone is further from UTC.
    most = timedelta(hours=12 if found["sign"] == "-" else 14)
    if offset > most:
        raise ValueError("should be one time, with a UTC offset from -12:00 to +14:00")
    return timezone(-offset if found["sign"] == "-" else offset)


def _day(text: str, zone: tzinfo | None, now_s: float) -> date:
    if text in _DAYS_FROM_TODAY:
        return datetime.fromtimestamp(now_s, zone).date() + timedelta(days=_DAYS_FROM_TODAY[text])
    digits = text.replace("-", "")
    try:
        return date(int(digits[:4]), int(digits[4:6]), int(digits[6:]))
    except ValueError as error:
        raise ValueError(f"is no date ({error})") from None


def _since_midnight(found: re.Match[str]) -> timedelta:
    """On the clock's face. ISO 8601 has 24:00 for the end of a day."""
    hour = int(found["hour"])
    minute = int(found["minute"] or 0)
    second = float(f"{found['second'] or 0}.{found['fraction'] or 0}")
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("should have an hour from 1 to 12 before am or pm")
        hour = hour % 12 + (12 if found["half"] == "pm" else 0)
    since = timedelta(hours=hour, minutes=minute, seconds=second)
    if minute >= 60 or second >= 60 or since > timedelta(days=1):
        raise ValueError("is no time of day")
    return since


def _start_of_day_s(day: date, zone: tzinfo | None) -> float:
    """Where daylight saving skips or repeats midnight, the day still has one start."""
    return datetime.combine(day, time(), zone).timestamp()


def _unix_s(moment: datetime) -> float:
    if moment.tzinfo is not None:
        return moment.timestamp()
    first_s = moment.replace(fold=0).timestamp()
    second_s = moment.replace(fold=1).timestamp()
    if first_s > second_s:
        raise ValueError("does not exist in the local zone, as daylight saving skips it")
    if first_s < second_s:
        offsets = (_offset(datetime.fromtimestamp(s).astimezone()) for s in (first_s, second_s))
        choices = " or ".join(f"{moment.isoformat()}{offset}" for offset in offsets)
        raise ValueError(f"comes twice in the local zone, as daylight saving ends; write {choices}")
    return first_s


def _offset(moment: datetime) -> str:
    digits = f"{moment:%z}"
    return f"{digits[:3]}:{digits[3:5]}"
