import time
from datetime import date, datetime, timezone

import pytest

from raypower import quantities, times


def utc(*parts):
    return datetime(*parts, tzinfo=timezone.utc).timestamp()


# 00:30 on 5 March in Paris.
NOW_S = utc(2027, 3, 4, 23, 30)


@pytest.fixture(autouse=True)
def in_paris(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("value", "expected_s"),
    [
        ("now", NOW_S),
        ("14:00", utc(2027, 3, 5, 13)),
        ("2:30 PM", utc(2027, 3, 5, 13, 30)),
        ("12am", utc(2027, 3, 4, 23)),
        ("24:00", utc(2027, 3, 5, 23)),
        ("14:00Z", utc(2027, 3, 4, 14)),
        ("Today", utc(2027, 3, 4, 23)),
        ("yesterday", utc(2027, 3, 3, 23)),
        ("tomorrow 9:05", utc(2027, 3, 6, 8, 5)),
        ("2027-07-01", utc(2027, 6, 30, 22)),
        ("2027-07-01 14:00", utc(2027, 7, 1, 12)),
        ("2027-07-01T14:00:01.5Z", utc(2027, 7, 1, 14) + 1.5),
        ("2027-07-01 14:00 UTC", utc(2027, 7, 1, 14)),
        ("2027-07-01T14:00-07:00", utc(2027, 7, 1, 21)),
        ("tomorrow 09:00 UTC-11:00", utc(2027, 3, 5, 20)),
        ("2027-07-01 14:00:00-07:00", utc(2027, 7, 1, 21)),
        ("20270701T140000+0530", utc(2027, 7, 1, 8, 30)),
        ("2027-10-31T02:30+01:00", utc(2027, 10, 31, 1, 30)),
        ("1800000000", 1.8e9),
        (1.8e9, 1.8e9),
        (date(2027, 7, 1), utc(2027, 6, 30, 22)),
        (datetime(2027, 7, 1, 14), utc(2027, 7, 1, 12)),
    ],
)
def test_a_time_is_read_as_people_write_it(value, expected_s):
    assert times.parse(value, NOW_S) == expected_s


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("2027-10-31 02:30", r"comes twice.*02:30:00\+02:00 or .*02:30:00\+01:00"),
        (datetime(2027, 10, 31, 2, 30), "comes twice"),
        ("2027-03-28 02:30", "daylight saving skips it"),
        ("03/04/2027", "the day or the month first"),
        ("14:00 CST", "give its UTC offset"),
        ("14:00-17:00", "should be one time"),
        ("tomorrow 09:00-11:00", "reads as a range; give the start and the end separately"),
        ("22:00-06:00", "reads as a range"),
        ("2027-07-01T14:00-17:00", "from -12:00 to"),
        ("2027-02-30", "is no date"),
        ("25:00", "is no time of day"),
        ("13pm", "from 1 to 12"),
        ("9999-12-31 24:00", "between the years"),
        (float("nan"), "between the years"),
        *((value, "should be a time") for value in ("", "14", "2027", "+01:00", "soon", None)),
    ],
)
def test_a_time_that_is_unclear_is_refused_with_the_cause(value, cause):
    with pytest.raises(ValueError, match=cause):
        times.parse(value, NOW_S)


@pytest.mark.parametrize(
    ("start", "end", "expected_s"),
    [
        ("14:00", "17:00", utc(2027, 3, 5, 16)),
        ("22:00", "06:00", utc(2027, 3, 6, 5)),
        ("22:00", "00:00", utc(2027, 3, 5, 23)),
        ("tomorrow 22:00", "6am", utc(2027, 3, 7, 5)),
        ("22:00", "tomorrow 06:00", utc(2027, 3, 6, 5)),
        ("2027-01-20T17:00-08:00", "20:00", utc(2027, 1, 21, 4)),
        ("2027-01-20T17:00-08:00", "02:00Z", utc(2027, 1, 21, 2)),
        (datetime(2027, 7, 1, 23, tzinfo=timezone.utc), "01:00", utc(2027, 7, 2, 1)),
        # Daylight saving begins in the night, and then had begun on the start's own day.
        ("2027-03-27 22:00", "06:00", utc(2027, 3, 28, 4)),
        ("2027-03-28 22:00", "02:30", utc(2027, 3, 29, 0, 30)),
        (None, "00:15", utc(2027, 3, 4, 23, 15)),
        (None, "00:00", utc(2027, 3, 5, 23)),
    ],
)
def test_a_time_of_day_as_an_end_is_the_next_after_the_start_in_its_zone(start, end, expected_s):
    assert times.parse_end(end, start, NOW_S) == expected_s


def test_a_time_is_shown_with_its_zone_and_can_be_read_back():
    assert times.show(utc(2027, 7, 1, 12)) == "2027-07-01 14:00:00 CEST (UTC+02:00)"
    for time_s in (utc(2027, 10, 31, 0, 30), utc(2027, 10, 31, 1, 30)):
        assert times.parse(times.show(time_s), NOW_S) == time_s


@pytest.mark.parametrize(
    ("text", "span_s"),
    [("3h", 10800), ("90min", 5400), ("15m", 900), ("2 d", 172800), ("1h30m", 5400), ("1e3s", 1e3)],
)
def test_a_span_is_read_as_people_write_it(text, span_s):
    assert quantities.seconds(text) == span_s
    assert quantities.seconds(times.show_span(span_s)) == span_s


@pytest.mark.parametrize("text", ["1h30", "30m1h", "1h 1h", "5ms", "1h 2x", "1:30"])
def test_a_span_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match="should be seconds"):
        quantities.seconds(text)
